// Gathers the problems of a file into one error, so that they can all be mended at once.
#pragma once

#include "base/error.h"

// `all` starts as zeros, and has a kind once it has a problem. Each further one gets a line.
void problems_add(Error *all, const Error *problem);
void problems_add_input(Error *all, const char *format, ...) PRINTF_LIKE(2);

// False, with them in `error`, if there are any.
bool problems_check(const Error *all, Error *error);
