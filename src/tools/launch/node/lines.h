// A process's output as whole lines, with the values of secret variables masked.
#pragma once

#include "base/util.h"

// What is to be masked, from entries NAME=VALUE. It includes the value of each private variable of
// the recipe's `env`, which may be NULL.
void secrets_collect(StringList *secrets, const StringList *environment,
                     const StringList *recipe_env);

// The caller frees it.
char *secrets_mask(const StringList *secrets, const char *text);

enum { MAX_LINE_BYTES = 16 << 10 };

typedef struct {
    int fd; // does not block; -1 after its end
    const StringList *secrets;
    size_t size;
    bool overflowed;
    char text[MAX_LINE_BYTES + 1];
} LineReader;

// Reads once, and gives `lines` each line that is then whole. Returns whether it got anything.
bool lines_read(LineReader *reader, const Notes *lines);

// Gives what is left, and closes the descriptor.
void lines_close(LineReader *reader, const Notes *lines);
