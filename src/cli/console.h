// Standard error: notes, failures, and on a terminal a status line that is redrawn in place.
#pragma once

#include "base/process.h"

typedef struct {
    bool is_terminal, is_silent, status_shown;
    Notes notes;
} Console;

void console_open(Console *console);
void console_line(Console *console, const char *format, ...) PRINTF_LIKE(2);
void console_status(Console *console, const char *text);

// On standard output.
void result_line(const char *format, ...) PRINTF_LIKE(1);

// Prints the error, and returns the exit status for it.
int console_fail(Console *console, const Error *error);
