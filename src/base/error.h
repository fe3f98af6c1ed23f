// Error handling, and notes to the user. Bad input or a failed run returns an Error. A bug aborts,
// and running out of memory ends the process at once.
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

// Each macro evaluates to false, so a function can fail with `return fail_input(error, ...)`.
#define fail_input(error, ...) (error_set(error, ERROR_INPUT, __VA_ARGS__), false)
#define fail_run(error, ...) (error_set(error, ERROR_RUN, __VA_ARGS__), false)
#define fail_within(error, ...) (error_prefix(error, __VA_ARGS__), false)

// These collect several problems into one error, a line for each, so that the user can fix them all
// at once. Zero-initialize `all`. Its `kind` is set once it holds a problem.
void problems_add(Error *all, const Error *problem);
void problems_add_input(Error *all, const char *format, ...) PRINTF_LIKE(2);

// Returns true if `all` is empty. Otherwise copies it to `error` and returns false.
bool problems_check(const Error *all, Error *error);

__attribute__((noreturn)) void assertion_failed(const char *condition, const char *file, int line);

// Called when an allocation fails. It calls the program's handler, which must end the process
// without allocating. It aborts if there is no handler.
__attribute__((noreturn)) void memory_ran_out(void);
void set_memory_handler(void (*handler)(void));

// An assertion that is checked in every build. If it fails while errno is ENOMEM, it is handled as
// an allocation failure.
#define REQUIRE(condition) \
    ((condition) ? (void)0 : assertion_failed(#condition, __FILE__, __LINE__))

#ifndef __cplusplus // which has no C atomics
#include <stdatomic.h>

// A log sink for the library's warnings and progress messages. A NULL Notes discards them.
typedef struct {
    void (*write)(void *context, const char *message);
    void *context;
    atomic_llong *progress_counter; // optional: the progress counter that the watchdog reads
} Notes;

void note(const Notes *notes, const char *format, ...) PRINTF_LIKE(2);

// Tells the watchdog that a long wait or task is not a hang. The task needs its own time limit.
void watchdog_keepalive(const Notes *notes);
#endif
