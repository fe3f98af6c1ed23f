// `moxie metrics`: prints the metrics that a run has logged so far.
#include "cli/command.h"
#include "cli/outputs.h"
#include "run/log/history.h"

static bool print_line(void *context, const char *line, size_t size, Error *error) {
    fwrite(line, size, 1, stdout);
    putchar('\n');
    return !ferror(stdout) || output_flush(error);
}

static bool run_metrics(Invocation *call, Error *error) {
    const char *run = call->operands.items[0];
    if (!history_exists(run))
        return fail_input(error, "%s is not a run folder, or has no metrics yet", run);
    return history_read_lines(run, print_line, NULL, error);
}

const Command METRICS_COMMAND = {
    .name = "metrics",
    .usage = "RUN",
    .summary = "Print a run's metrics so far",
    .details =
        "It prints the lines of metrics.jsonl, each step once and in order. The run may still be "
        "in progress, even on a bucket, where that file appears only when the job ends.",
    .operands = {1, 1},
    .operand_hint = "metrics needs one run folder, as in: moxie metrics runs/book",
    .run = run_metrics,
};
