#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/build.h"
#include "base/json.h"
#include "cli/commands.h"

static bool has_finished;

// Any thread may get here, and perhaps several. Only the first speaks.
static void stop_for_memory(void) {
    static const char MESSAGE[] =
        "moxie: memory ran out; give the process more (see `ulimit -v` and the job's limits), or "
        "use fewer threads (train.threads) or shorter lines of data\n";
    static atomic_flag is_stopping = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&is_stopping))
        pause();
    fputs(MESSAGE, stderr);
    _exit(EXIT_FAILURE);
}

// OpenMP's runtime exits when it cannot map a thread's stack, and does not name the cause.
static void explain_early_exit(void) {
    if (!has_finished && errno == ENOMEM)
        stop_for_memory();
}

static bool asks_for_help(int count, char **arguments) {
    for (int i = 0; i < count; i++) {
        if (strcmp(arguments[i], "--help") == 0 || strcmp(arguments[i], "-h") == 0)
            return true;
    }
    return false;
}

static int run(int count, char **arguments) {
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

int main(int count, char **arguments) {
    set_memory_handler(stop_for_memory);
    json_check_allocations();
    atexit(explain_early_exit);
    const int status = run(count, arguments);
    has_finished = true;
    return status;
}
