#include "io/jinja/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Under AddressSanitizer each allocation has a block of its own, so that overflows are found.
#if defined(__has_feature)
#define IS_SANITIZED __has_feature(address_sanitizer)
#elif defined(__SANITIZE_ADDRESS__)
#define IS_SANITIZED 1
#else
#define IS_SANITIZED 0
#endif

// Each limit is a base amount, plus an amount for each byte of the input.
enum { BASE_STEPS = 1 << 22, STEPS_PER_BYTE = 256, BASE_MEMORY = 32 << 20, MEMORY_PER_BYTE = 64 };

Jinja *jinja_create(void) {
    return allocate(1, sizeof(Jinja));
}

void jinja_free(Jinja *j) {
    if (!j)
        return;
    for (size_t i = 0; i < j->block_count; i++)
        free(j->blocks[i].memory);
    free(j->blocks);
    free(j);
}

JinjaMark jinja_mark(const Jinja *j) {
    return j->at;
}

void jinja_release(Jinja *j, JinjaMark mark) {
    j->at = mark;
    j->last_sum = (StringBuilder){0};
}

// Released blocks are kept and reused, because the page faults of newly allocated memory would take
// longer than the rendering itself.
static void start_block(Jinja *j, size_t size) {
    if (j->at.block == j->block_count) {
        j->blocks = grow(j->blocks, j->block_count, sizeof *j->blocks);
        j->blocks[j->block_count++] = (ArenaBlock){0};
    }
    ArenaBlock *block = &j->blocks[j->at.block++];
    j->at.used = 0;
    if (block->memory && block->capacity >= size && !IS_SANITIZED)
        return;
    free(block->memory);
    block->capacity = IS_SANITIZED ? size : size + size / 2 + (64 << 10);
    block->memory = allocated(malloc(block->capacity ? block->capacity : 1));
}

void *jinja_allocate(Jinja *j, size_t size) {
    const size_t rounded = IS_SANITIZED ? size : (size + 7) & ~(size_t)7;
    if ((j->at.total += rounded) > j->memory_limit && j->error)
        jinja_fail(j, "the template needs too much memory");
    if (IS_SANITIZED || !j->at.block || j->at.used + rounded > j->blocks[j->at.block - 1].capacity)
        start_block(j, rounded);
    j->at.used += rounded;
    return j->blocks[j->at.block - 1].memory + j->at.used - rounded;
}

void *jinja_copy(Jinja *j, const void *data, size_t size) {
    return memcpy(jinja_allocate(j, size), data, size);
}

void *jinja_grow(Jinja *j, void *items, size_t count, size_t size) {
    if (count & (count - 1))
        return items;
    jinja_check_size(j, 2 * count);
    void *larger = jinja_allocate(j, (count ? 2 * count : 1) * size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void jinja_check_size(Jinja *j, size_t size) {
    if (size > JINJA_MAX_SIZE)
        jinja_fail(j, "the template makes a string or a list that is too long");
}

void jinja_fail(Jinja *j, const char *format, ...) {
    REQUIRE(j->error);
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(j->error, ERROR_INPUT, "line %d: %s", j->line, message);
    longjmp(j->on_failure, 1);
}

bool jinja_try(Jinja *j, void (*work)(Jinja *j, void *context), void *context, Error *error) {
    if (j->at.input > JINJA_MAX_SIZE)
        return fail_input(error, "its input is larger than 256 MiB");
    j->error = error;
    j->line = 1;
    j->depth = 0;
    j->steps_left = BASE_STEPS + STEPS_PER_BYTE * (int64_t)j->at.input;
    j->memory_limit = j->at.total + BASE_MEMORY + MEMORY_PER_BYTE * j->at.input;
    if (setjmp(j->on_failure)) {
        j->error = NULL;
        return false;
    }
    work(j, context);
    j->error = NULL;
    return true;
}
