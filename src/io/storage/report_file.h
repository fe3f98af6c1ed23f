// Recognizes Moxie's HTML reports, which may be overwritten and are never read as data.
#pragma once

#include <stdbool.h>

// The version of the report's format follows this tag.
#define REPORT_GENERATOR "<meta name=generator content=\"Moxie report "

bool file_is_report(const char *path);
