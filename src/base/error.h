// Error handling, and notes, which are warnings and progress messages for the user. On bad input or
// a runtime failure, a function fills in an Error and returns. A failed assertion aborts the
// process, and running out of memory also ends the process at once.
#pragma once

#include <stdbool.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

// ERROR_INPUT is bad input from the user, and gives exit status 2. ERROR_RUN is any other failure,
// such as an I/O error, and gives exit status 1.
typedef enum { ERROR_NONE, ERROR_INPUT, ERROR_RUN } ErrorKind;

typedef struct {
    ErrorKind kind;
    char message[2048];
    int errno_value; // set by error_set_errno(); otherwise 0
} Error;

void error_set(Error *error, ErrorKind kind, const char *format, ...) PRINTF_LIKE(3);

// Sets the error for a system call that failed with the errno value `cause`. The message is "cannot
// ACTION PATH: ", followed by strerror(cause).
void error_set_errno(Error *error, ErrorKind kind, const char *action, const char *path, int cause);

// Puts the formatted text, followed by ": ", in front of the error's existing message.
void error_prefix(Error *error, const char *format, ...) PRINTF_LIKE(2);

// Each macro evaluates to false, so a function can fail with `return fail_input(error, ...)`.
#define fail_input(error, ...) (error_set(error, ERROR_INPUT, __VA_ARGS__), false)
#define fail_run(error, ...) (error_set(error, ERROR_RUN, __VA_ARGS__), false)
#define fail_with_context(error, ...) (error_prefix(error, __VA_ARGS__), false)

// These collect several problems into the error `all`, one per line, so that the user can fix them
// all at once. Zero-initialize `all` first. `all->kind` is nonzero once a problem has been added.
void problems_add(Error *all, const Error *problem);
void problems_add_input(Error *all, const char *format, ...) PRINTF_LIKE(2);

// Returns true if `all` is empty. Otherwise copies it to `error` and returns false.
bool problems_check(const Error *all, Error *error);

__attribute__((noreturn)) void assertion_failed(const char *condition, const char *file, int line);

// memory_ran_out() is called when an allocation fails. It calls the handler given to
// set_memory_handler(), which must end the process without allocating. If no handler was set, it
// aborts.
__attribute__((noreturn)) void memory_ran_out(void);
void set_memory_handler(void (*handler)(void));

// An assertion that is checked in every build. If it fails while errno is ENOMEM, it is handled as
// an allocation failure.
#define REQUIRE(condition) \
    ((condition) ? (void)0 : assertion_failed(#condition, __FILE__, __LINE__))

#ifndef __cplusplus // CUDA C++ code also includes this header, and cannot use <stdatomic.h>
#include <stdatomic.h>

// A log sink for the library's warnings and progress messages. A NULL Notes discards them.
typedef struct {
    void (*write)(void *context, const char *message);
    void *context;
    atomic_llong *progress_counter; // optional; watchdog_keepalive() increments it
} Notes;

void note(const Notes *notes, const char *format, ...) PRINTF_LIKE(2);

// The watchdog is a thread that ends a multi-rank job when a rank stops making progress. Call this
// regularly during a long wait or task, so that the watchdog does not mistake it for a hang. The
// watchdog then cannot detect a real hang in that task, so the task needs its own time limit.
void watchdog_keepalive(const Notes *notes);
#endif
