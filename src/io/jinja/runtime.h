// Memory, limits and failure, for both compiling and rendering. All memory is in one arena, so a
// failure can jump straight back to jinja_try().
#pragma once

#include <setjmp.h>

#include "io/jinja/jinja.h"

typedef JinjaValue Value;

// A string that is being built. The origins of its bytes start at `bytes + capacity`.
typedef struct {
    char *bytes;
    size_t size, capacity;
} StringBuilder;

typedef struct {
    char *memory;
    size_t capacity;
} ArenaBlock;

struct Jinja {
    ArenaBlock *blocks;
    size_t block_count;
    JinjaMark at; // `block` counts the blocks in use, and `input` the bytes of the caller's values

    Error *error; // NULL outside jinja_try()
    jmp_buf on_failure;
    int line, depth;
    int64_t steps_left;
    size_t memory_limit;

    const Value *variables; // the values of the template's free names
    StringBuilder output;
    StringBuilder last_sum; // the last long concatenation, which has room to grow in place
    int captures; // how many macros and blocks are capturing the output
    Range *generations;
    size_t generation_count;
};

// Calls `work` under limits that grow with the size of the input. Returns false if it fails.
bool jinja_try(Jinja *j, void (*work)(Jinja *j, void *context), void *context, Error *error);

__attribute__((noreturn, cold)) void jinja_fail(Jinja *j, const char *format, ...) PRINTF_LIKE(2);

static inline void jinja_spend(Jinja *j, size_t steps) {
    if ((j->steps_left -= (int64_t)steps) < 0 && j->error)
        jinja_fail(j, "the template takes too many steps");
}

// Call these around each recursion. `levels` is the most nested calls that it makes.
static inline void jinja_enter(Jinja *j, int levels) {
    enum { MAX_DEPTH = 1000 };
    if ((j->depth += levels) > MAX_DEPTH)
        jinja_fail(j, "the template or its data is nested too deeply");
}

static inline void jinja_leave(Jinja *j, int levels) {
    j->depth -= levels;
}

void *jinja_copy(Jinja *j, const void *data, size_t size);

// Like grow(), for an array in the arena.
void *jinja_grow(Jinja *j, void *items, size_t count, size_t size);

// Fails if a string or a list cannot have that size.
void jinja_check_size(Jinja *j, size_t size);
