#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/build.h"
#include "cli/commands.h"

static bool asks_for_help(int count, char **arguments) {
    for (int i = 0; i < count; i++) {
        if (strcmp(arguments[i], "--help") == 0 || strcmp(arguments[i], "-h") == 0)
            return true;
    }
    return false;
}

int main(int count, char **arguments) {
    Console console;
    console_open(&console);
    signal(SIGXFSZ, SIG_IGN); // a file size limit should fail the write, not end the process

    if (count < 2 || asks_for_help(1, arguments + 1)) {
        print_help(NULL);
        return count < 2 ? EXIT_BAD_INPUT : EXIT_SUCCESS;
    }
    if (strcmp(arguments[1], "--version") == 0) {
        printf("moxie %s\n", build_version());
        return EXIT_SUCCESS;
    }
    Error error;
    const Command *command = command_find(arguments[1], &error);
    if (!command)
        return console_fail(&console, &error);
    const bool completes =
        command == &HELP_COMMAND && count > 2 && strcmp(arguments[2], "--complete") == 0;
    if (!completes && asks_for_help(count - 2, arguments + 2)) {
        print_help(command);
        return EXIT_SUCCESS;
    }
    return command->run(&console, count - 2, arguments + 2);
}
