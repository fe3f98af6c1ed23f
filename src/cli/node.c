#include "tools/launch/node/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/process.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "engine/comm/mpi/transport.h"
#include "tools/launch/command.h"
#include "tools/launch/node/supervisor.h"

enum { RANKS, NODES, INDEX, LEADER, LOG_FOLDER, LOG_NAME, OPTION_COUNT };
enum { MAX_NODE_RANKS = 1024 };

// An option that is not given leaves `*number` as it is.
static bool read_number(const Option *option, int least, int most, int *number, Error *error) {
    int64_t value = *number;
    const bool ok = option_integer(option, least, most, &value, error);
    *number = (int)value;
    return ok;
}

static bool read_options(Node *node, const Option *options, Error *error) {
    node->leader = options[LEADER].value;
    node->log_folder = options[LOG_FOLDER].value;
    node->log_name = options[LOG_NAME].value;
    if (!options[RANKS].value)
        return fail_input(error, "--ranks N is required: the number of ranks on each node");
    if (node->log_name && !node->log_folder)
        return fail_input(error, "--log-name needs --log-folder");
    return read_number(&options[RANKS], 1, MAX_NODE_RANKS, &node->ranks, error) &&
           read_number(&options[NODES], 1, MAX_RANKS / node->ranks, &node->nodes, error) &&
           read_number(&options[INDEX], 0, node->nodes - 1, &node->index, error) &&
           (node->nodes == 1 || options[INDEX].value ||
            fail_input(error, "several nodes need --index, this one's place from 0"));
}

static void stop_at_once(int number) {
    _exit(EXIT_STOPPED);
}

// PID 1 ignores a signal that it does not catch, and loading a recipe may wait for the network.
static void catch_early_signals(const sigset_t *signals) {
    for (int number = 1; number < SIGRTMIN; number++) {
        if (sigismember(signals, number))
            signal(number, stop_at_once);
    }
}

// Rank 0 repeats what there is to note about the recipe.
static void drop_note(void *context, const char *message) {
}

static void print_line(void *context, const char *line) {
    fprintf(stderr, "%s\n", line);
}

static int run_node(Console *console, int count, char **arguments) {
    Option options[] = {
        [RANKS] = {"--ranks", OPTION_VALUE},           [NODES] = {"--nodes", OPTION_VALUE},
        [INDEX] = {"--index", OPTION_VALUE},           [LEADER] = {"--leader", OPTION_VALUE},
        [LOG_FOLDER] = {"--log-folder", OPTION_VALUE}, [LOG_NAME] = {"--log-name", OPTION_VALUE}};
    sigset_t signals;
    stop_signals(&signals);
    catch_early_signals(&signals);
    // Longer than rank 0 keeps the seat of a rank whose host has vanished.
    setenv(RETRY_VARIABLE, "45", false);
    const char *last_words = getenv("MOXIE_TERMINATION_LOG");
    Draft draft;
    Recipe recipe = {0};
    Node node = {&recipe, .nodes = 1, .mpirun = mpi_launcher(),
                 .last_words = last_words ? last_words : "/dev/termination-log"};
    Error error;
    int status = EXIT_FAILURE;
    bool ok = arguments_parse(&draft, options, OPTION_COUNT, count, arguments, &error) &&
              read_options(&node, options, &error);
    if (ok) {
        char *program = own_program();
        node.train = command_for(program, "train", &draft);
        free(program);
        set_recipe_env(&draft); // the ranks inherit it, and the hub's variables bear on loading
        ok = draft_load(&draft, &recipe, &(Notes){drop_note}, &error);
    }
    if (ok)
        note_idle_keys(&recipe, "node", &console->notes);
    sigprocmask(SIG_BLOCK, &signals, NULL); // for good: a late one must not change the status
    if (!ok || !node_run(&node, &(Notes){print_line}, &status, &error)) {
        leave_last_words(node.last_words, error.message);
        status = console_fail(console, &error);
    }
    string_list_free(&node.train);
    recipe_free(&recipe);
    draft_free(&draft);
    return status;
}

const Command NODE_COMMAND = {
    .name = "node",
    .run = run_node,
    .usage = "[RECIPE] [key=value ...] --ranks N [OPTION ...]",
    .summary = "Start and supervise one node's ranks, as launched jobs do",
    .details =
        "\n"
        "  --ranks N         on each node\n"
        "  --nodes N         in the job (default: 1); several need the next two, and the same\n"
        "                    MOXIE_JOB_SECRET on each\n"
        "  --index I         this node's place, from 0\n"
        "  --leader HOST     the name or address of node 0\n"
        "  --log-folder DIR  also write the output there, under a new name for each attempt\n"
        "  --log-name NAME   how that name begins (default: node-I)\n"
        "\nThe exit status is the ranks'. On SIGTERM, SIGINT, SIGHUP or SIGUSR1 they finish the "
        "step and\nsave, and it is 143.\n",
};
