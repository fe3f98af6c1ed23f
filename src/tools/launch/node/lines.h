// Splits a process's output into lines, and masks the values of secret environment variables.
#pragma once

#include "base/util.h"

// Collects the values to mask from the NAME=VALUE entries of `environment`. These are the values
// that look like credentials, and the values of the recipe's private variables, which `recipe_env`
// lists by name only (see config/variables.h). `recipe_env` may be NULL.
void secrets_collect(StringList *secrets, const StringList *environment,
                     const StringList *recipe_env);

// Returns `text` with each secret replaced by ***. The caller frees it.
char *secrets_mask(const StringList *secrets, const char *text);

enum { MAX_LINE_BYTES = 16 << 10 };

typedef struct {
    int fd; // non-blocking; -1 after the end of the stream
    const StringList *secrets;
    size_t size;
    bool overflowed; // the current line is too long for `text`, and is truncated
    char text[MAX_LINE_BYTES + 1];
} LineReader;

// Reads once, and passes each complete line to `lines`. Returns whether it read anything.
bool lines_read(LineReader *reader, const Notes *lines);

// Passes on the remaining output, and closes the descriptor.
void lines_close(LineReader *reader, const Notes *lines);
