// Recognizes an HTML report that Moxie wrote. A new report may overwrite such a file, and the data
// loader skips it when it collects training data.
#pragma once

#include <stdbool.h>

// A report has this text near its start, followed by the version of the report's format.
#define REPORT_GENERATOR "<meta name=generator content=\"Moxie report "

bool file_is_report(const char *path);
