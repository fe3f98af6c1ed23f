// Bad input or a failed run comes back as an Error. A bug aborts, and a lack of memory ends the
// process at once.
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

typedef enum { ERROR_NONE, ERROR_INPUT, ERROR_RUN } ErrorKind;

typedef struct {
    ErrorKind kind;
    char message[2048];
    int errno_value; // set by error_set_errno(); otherwise 0
} Error;

void error_set(Error *error, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);

// For a failed system call. The message is "cannot ACTION PATH: " and the description of `cause`.
void error_set_errno(Error *error, ErrorKind kind, const char *action, const char *path, int cause);

// Puts "CONTEXT: " before the message.
void error_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);

// Each is false, so that a function fails with `return fail_input(error, ...)`.
#define fail_input(error, ...) (error_set(error, ERROR_INPUT, __VA_ARGS__), false)
#define fail_run(error, ...) (error_set(error, ERROR_RUN, __VA_ARGS__), false)
#define fail_within(error, ...) (error_prefix(error, __VA_ARGS__), false)

// `all` starts as zeros, and has a kind once it has a problem. Each further one gets a line.
void problems_add(Error *all, const Error *problem);
void problems_add_input(Error *all, const char *format, ...) PRINTF_LIKE(2);

// False, with them in `error`, if there are any.
bool problems_check(const Error *all, Error *error);

__attribute__((noreturn)) void invariant_broken(const char *condition, const char *file, int line);

// For a failed allocation. It calls the program's handler, which must end the process without
// allocating, and aborts if there is none.
__attribute__((noreturn)) void memory_ran_out(void);
void set_memory_handler(void (*handler)(void));

// Checked in every build. If errno is ENOMEM, a failure counts as memory_ran_out().
#define REQUIRE(condition) \
    ((condition) ? (void)0 : invariant_broken(#condition, __FILE__, __LINE__))

#ifndef __cplusplus // which has no C atomics
#include <stdatomic.h>

// Where library code sends what the user should know but need not stop for. NULL discards it.
typedef struct {
    void (*write)(void *context, const char *message);
    void *context;
    atomic_llong *on_progress; // optional: the sign of life that a job's watch looks for
} Notes;

void note(const Notes *notes, const char *format, ...) PRINTF_LIKE(2);

// From a long wait or task that has a time limit of its own, so that it is not taken for a stall.
void note_alive(const Notes *notes);
#endif
