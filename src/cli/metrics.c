#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "run/log/history.h"

static bool fail_to_print(Error *error) {
    return fail_run(error, "cannot write to standard output: %s", strerror(errno));
}

static bool print_line(void *context, const char *line, size_t size, Error *error) {
    return (fwrite(line, size, 1, stdout) == 1 && putchar('\n') != EOF) || fail_to_print(error);
}

static int run_metrics(Console *console, int count, char **arguments) {
    Error error;
    bool ok = (count == 1 && *arguments[0] && *arguments[0] != '-') ||
              fail_input(&error, "metrics needs one run folder, as in: moxie metrics runs/book");
    if (ok && !history_exists(arguments[0]))
        ok = fail_input(&error, "%s is not the folder of a run with any metrics", arguments[0]);
    ok = ok && history_read_lines(arguments[0], print_line, NULL, &error) &&
         (fflush(stdout) == 0 || fail_to_print(&error));
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command METRICS_COMMAND = {
    .name = "metrics",
    .run = run_metrics,
    .usage = "RUN",
    .summary = "Print a run's metrics so far",
    .details =
        "\nIt prints the lines of metrics.jsonl, each step once and in order. The run may be "
        "going on, on\n"
        "a disk or on a bucket, where that file appears only once the job has ended.\n",
};
