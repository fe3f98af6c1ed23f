#include "cli/console.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const char CLEAR_LINE[] = "\r\x1B[K";

static void write_note(void *console, const char *message) {
    console_line(console, "note: %s", message);
}

void console_open(Console *console) {
    const char *terminal = getenv("TERM");
    *console = (Console){
        .is_terminal = isatty(STDERR_FILENO) && !(terminal && strcmp(terminal, "dumb") == 0),
        .notes = {write_note, console},
    };
}

void console_line(Console *console, const char *format, ...) {
    if (console->is_silent)
        return;
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    for (char *c = line; *c; c++) { // a name from a file must not drive the terminal
        if ((unsigned char)*c < ' ' && *c != '\n')
            *c = '?';
    }
    fprintf(stderr, "%s%s\n", console->status_shown ? CLEAR_LINE : "", line);
    console->status_shown = false;
}

void console_status(Console *console, const char *text) {
    if (console->is_silent)
        return;
    struct winsize size; // a line that wraps could not be redrawn
    const int columns =
        ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
    fprintf(stderr, "%s%.*s", CLEAR_LINE, columns - 1, text);
    console->status_shown = true;
}

int console_fail(Console *console, const Error *error) {
    console_line(console, "moxie: %s", error->message);
    return error->kind == ERROR_INPUT ? EXIT_BAD_INPUT : EXIT_FAILURE;
}
