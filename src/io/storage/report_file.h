// How a report that Moxie wrote is known, so that it may be replaced and is never taken for data.
#pragma once

#include <stdbool.h>

// The page's version follows it.
#define REPORT_GENERATOR "<meta name=generator content=\"Moxie report "

bool file_is_report(const char *path);
