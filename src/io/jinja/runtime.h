// Memory, limits and failure, for both compiling and rendering. All memory is in one arena, so a
// failure has nothing to free, and can longjmp() straight back to jinja_try().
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
    JinjaMark at; // the arena's current position

    Error *error; // NULL outside jinja_try()
    jmp_buf on_failure;
    int line, depth;
    int64_t steps_left;
    size_t memory_limit;

    const Value *variables; // the values of JinjaTemplate.names
    StringBuilder output;
    StringBuilder last_sum; // the last long result of jinja_join(), which may extend it in place
    int captures; // how many macros and `set`, `filter` or `generation` blocks are running
    Range *generations;
    size_t generation_count;
};

// Calls `work` under limits that grow with the size of the input. Returns false if it fails.
bool jinja_try(Jinja *j, void (*work)(Jinja *j, void *context), void *context, Error *error);

__attribute__((noreturn, cold)) void jinja_fail(Jinja *j, const char *format, ...) PRINTF_LIKE(2);

// Counts work against the limit on steps. A step is about one operation, or 64 bytes of copied
// text.
static inline void jinja_spend(Jinja *j, size_t steps) {
    if ((j->steps_left -= (int64_t)steps) < 0 && j->error)
        jinja_fail(j, "the template takes too many steps");
}

// Call jinja_enter() before a recursive call and jinja_leave() after it, so that a template cannot
// overflow the C stack. `levels` estimates how many stack frames that call adds.
static inline void jinja_enter(Jinja *j, int levels) {
    enum { MAX_DEPTH = 1000 };
    if ((j->depth += levels) > MAX_DEPTH)
        jinja_fail(j, "the template or its data is nested too deeply");
}

static inline void jinja_leave(Jinja *j, int levels) {
    j->depth -= levels;
}

void *jinja_copy(Jinja *j, const void *data, size_t size);

// Makes room for one more item in an array of `count` items in the arena, and returns the array.
// The capacity is not stored: it doubles whenever `count` is a power of two.
void *jinja_grow(Jinja *j, void *items, size_t count, size_t size);

// Fails if a string or a list cannot have that size.
void jinja_check_size(Jinja *j, size_t size);
