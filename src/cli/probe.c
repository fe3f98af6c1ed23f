#include "run/train/probe.h"

#include <stdlib.h>

#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/outputs.h"
#include "cli/ranks.h"

static int probe(Console *console, Job *job, int count, char **arguments) {
    Option options[] = {{.name = "--batch"}, {.name = "--out"}};
    Recipe recipe;
    Error error;
    double loss;
    const bool read = arguments_read(&recipe, options, COUNT_OF(options), count, arguments,
                                     &console->notes, &error) &&
                      (!job_leads(job) || output_check(options[1].value, OUTPUT_PROBE, &error));
    const bool ok =
        comm_all_ok(&job->comm, read, &error) &&
        probe_run(&recipe, job, options[0].value, options[1].value, &loss, &console->notes, &error);
    recipe_free(&recipe);
    if (!ok)
        return console_fail(console, &error);
    console_line(console, "loss %.6f; logits and gradients are in %s", loss, options[1].value);
    return EXIT_SUCCESS;
}

static int run_probe(Console *console, int count, char **arguments) {
    Option options[] = {{.name = "--batch"}, {.name = "--out"}};
    start_with_recipe_env(console, &PROBE_COMMAND, options, COUNT_OF(options), count, arguments);
    return run_as_rank(probe, console, count, arguments);
}

const Command PROBE_COMMAND = {
    .name = "probe",
    .run = run_probe,
    .usage = "[RECIPE] [key=value ...] --batch IN.safetensors --out OUT.safetensors",
    .summary = "Write one batch's logits, loss and gradients, with no update",
    .details =
        "\nIN holds input_ids [B, S], and optionally labels (unshifted, -100 ignored), "
        "position_ids\n"
        "(a 0 starts a packed document) and attention_mask. OUT holds, in F32: logits [B, S, V],\n"
        "loss and its parts, and grad.NAME for each trained tensor, before clipping.\n"
        "Under mpirun or srun the batch is split as train would split it, and OUT is still "
        "whole.\nOUT may replace an earlier probe's output, and no other file.\n",
};
