#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void error_set(Error *error, ErrorKind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->kind = kind;
    error->errno_value = 0;
}

void error_set_errno(Error *error, ErrorKind kind, const char *action, const char *path,
                     int cause) {
    error_set(error, kind, "cannot %s %s: %s", action, path, strerror(cause));
    error->errno_value = cause;
}

void error_prefix(Error *error, const char *format, ...) {
    const Error cause = *error;
    char context[sizeof error->message / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    error_set(error, cause.kind, "%s: %s", context, cause.message);
    error->errno_value = cause.errno_value;
}

void problems_add(Error *all, const Error *problem) {
    static const char MORE[] = "\n  and more";
    if (!all->kind) {
        *all = *problem;
        return;
    }
    // Drop the "FILE: " prefix if the first problem has the same prefix.
    const char *text = problem->message, *colon = strstr(text, ": ");
    if (colon && strncmp(text, all->message, (size_t)(colon + 2 - text)) == 0)
        text = colon + 2;
    const size_t length = strlen(all->message), left = sizeof all->message - length;
    // Once the message is full it ends in MORE, and further problems are dropped.
    if (length >= strlen(MORE) && strcmp(all->message + length - strlen(MORE), MORE) == 0)
        return;
    if (strlen(text) + 3 + sizeof MORE <= left)
        snprintf(all->message + length, left, "\n  %.*s", (int)strlen(text), text);
    else
        snprintf(all->message + length, left, "%s", MORE);
}

void problems_add_input(Error *all, const char *format, ...) {
    Error problem = {ERROR_INPUT};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem.message, sizeof problem.message, format, arguments);
    va_end(arguments);
    problems_add(all, &problem);
}

bool problems_check(const Error *all, Error *error) {
    if (all->kind)
        *error = *all;
    return !all->kind;
}

static void (*memory_handler)(void);

void set_memory_handler(void (*handler)(void)) {
    memory_handler = handler;
}

void memory_ran_out(void) {
    if (memory_handler)
        memory_handler();
    abort();
}

void assertion_failed(const char *condition, const char *file, int line) {
    if (errno == ENOMEM && memory_handler)
        memory_handler();
    fprintf(stderr, "moxie: internal error at %s:%d: expected %s\n", file, line, condition);
    abort();
}

void note(const Notes *notes, const char *format, ...) {
    if (!notes)
        return;
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    notes->write(notes->context, message);
}

void watchdog_keepalive(const Notes *notes) {
    if (notes && notes->progress_counter)
        atomic_fetch_add_explicit(notes->progress_counter, 1, memory_order_relaxed);
}
