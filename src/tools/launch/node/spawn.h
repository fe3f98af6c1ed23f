// Starting a program with an environment of its own.
#pragma once

#include <sys/types.h>

#include "base/util.h"

// These are lists of NAME=VALUE. Setting an entry replaces that of the same name.
StringList environment_inherit(bool (*leaves_out)(const char *entry)); // which may be NULL
void environment_set(StringList *environment, const char *format, ...) PRINTF_LIKE(2);

// The child leads a group of its own, and gets `orphan_signal` if this thread ends. `*output` reads
// both its streams, and does not block. Returns 0, with errno set, on failure.
pid_t spawn(const StringList *command, const StringList *environment, int orphan_signal,
            int *output);

// Makes this process that program. It returns only if it fails.
bool become(const StringList *command, const StringList *environment, Error *error);
