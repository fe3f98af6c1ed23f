#include "config/problems.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

void problems_add(Error *all, const Error *problem) {
    static const char MORE[] = "\n  and more";
    if (!all->kind) {
        *all = *problem;
        return;
    }
    // A file's name is not repeated on each line.
    const char *text = problem->message, *colon = strstr(text, ": ");
    if (colon && strncmp(text, all->message, (size_t)(colon + 2 - text)) == 0)
        text = colon + 2;
    const size_t length = strlen(all->message), left = sizeof all->message - length;
    if (ends_with(all->message, MORE))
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
