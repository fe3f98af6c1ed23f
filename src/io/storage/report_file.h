// Recognizes an HTML report that Moxie wrote, so that it may be overwritten and is never read as
// data.
#pragma once

#include <stdbool.h>

// The version of the report's format follows this tag.
#define REPORT_GENERATOR "<meta name=generator content=\"Moxie report "

bool file_is_report(const char *path);
