// Object stores that are mounted as folders.
#pragma once

#include <stdbool.h>

// By the type of the mount that has the path, which need not exist yet.
bool path_is_on_bucket(const char *path);
