// The entry point: finds the command, parses its arguments, runs it and reports any failure.
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/build.h"
#include "base/json.h"
#include "cli/environment.h"
#include "cli/help.h"
#include "cli/outputs.h"

static bool has_finished;

// Several threads may run out of memory at once. Only the first prints the message.
static void exit_out_of_memory(void) {
    static atomic_flag is_stopping = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set(&is_stopping))
        pause();
    exit_with_message(
        "moxie: memory ran out; give the process more (see `ulimit -v` and the job's limits), or "
        "use fewer threads (train.threads) or shorter lines of data\n");
}

// This is an atexit() handler. When the OpenMP runtime cannot allocate a thread's stack, it calls
// exit() without saying that memory ran out. This detects that case and prints the cause.
static void explain_early_exit(void) {
    if (!has_finished && errno == ENOMEM)
        exit_out_of_memory();
}

static bool asks_for_help(int count, char **arguments) {
    for (int i = 0; i < count; i++) {
        if (strcmp(arguments[i], "--help") == 0 || strcmp(arguments[i], "-h") == 0)
            return true;
    }
    return false;
}

static int finish_printing(Console *console) {
    Error error;
    return output_flush(&error) ? EXIT_SUCCESS : console_fail(console, &error);
}

// `words` are the arguments after the program's name.
static int run(int count, char **words) {
    Console console;
    console_open(&console);
    signal(SIGXFSZ, SIG_IGN); // a file size limit should fail the write, not end the process

    if (count < 1 || asks_for_help(1, words)) {
        print_overview();
        return count < 1 ? EXIT_BAD_INPUT : finish_printing(&console);
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("moxie %s\n", build_version());
        return finish_printing(&console);
    }
    Error error;
    const Command *command = command_find(words[0], &error);
    if (!command)
        return console_fail(&console, &error);
    // The words after --complete are the partly typed command line that the shell wants completed,
    // so they must not be parsed as arguments of `moxie help`.
    if (command == &HELP_COMMAND && count > 1 && strcmp(words[1], "--complete") == 0) {
        print_completions(count - 2, words + 2);
        return finish_printing(&console);
    }
    const Command *sub = count > 1 ? subcommand_find(command, words[1]) : NULL;
    const int first = sub ? 2 : 1;
    command = sub ? sub : command;
    if (asks_for_help(count - first, words + first)) {
        print_command_help(command);
        return finish_printing(&console);
    }
    Invocation call;
    const bool parsed =
        invocation_parse(&call, command, &console, count - first, words + first, &error);
    if (parsed && command->flags & APPLIES_ENV)
        restart_with_recipe_env(&call.draft, count, words, &console.notes);
    const int status = command->flags & RUNS_AS_RANKS ? run_as_rank(&call, parsed, &error)
                                                      : invocation_run(&call, parsed, &error);
    invocation_free(&call);
    return status;
}

int main(int count, char **arguments) {
    set_memory_handler(exit_out_of_memory);
    json_check_allocations();
    atexit(explain_early_exit);
    const int status = run(count - 1, arguments + 1);
    has_finished = true;
    return status;
}
