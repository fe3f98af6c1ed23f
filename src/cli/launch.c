#include "tools/launch/launch.h"
#include "io/data/dataset.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/text.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "config/differences.h"
#include "engine/comm/mpi/transport.h"

enum { TARGET, HARDWARE, DEVICES, IMAGE, NAME, DRY_RUN, OUT, OPTION_COUNT };

static void print_job(Console *console, const Launch *launch) {
    const Plan *plan = &launch->plan;
    console_line(console, "job     %d x %s on %d node%s", plan->devices, launch->hardware.name,
                 launch->nodes, launch->nodes == 1 ? "" : "s");
    console_line(console, "memory  %s of %s on the fullest",
                 format_bytes((double)plan_peak_bytes(plan)).text,
                 format_bytes((double)plan->capacity_bytes).text);
    if (launch->recipe->launch.target != TARGET_LOCAL)
        console_line(console, "folder  %s", launch->recipe->out);
    const bool has_forecast =
        launch->node_gpus || launch->nodes == 1;          // a CPU's knows of no network
    if (has_forecast && launch->recipe->train.epochs > 0) // only the data can tell the steps
        console_line(console, "time    %.3g s for each step (a forecast), for %g epochs",
                     plan->forecast.step_seconds, launch->recipe->train.epochs);
    else if (has_forecast)
        console_line(
            console, "time    %s for %lld steps (a forecast)",
            format_duration(plan->forecast.step_seconds * (double)recipe_last_step(launch->recipe))
                .text,
            (long long)recipe_last_step(launch->recipe));
    StringList caveats = recipe_caveats(launch->recipe);
    char *line = string_list_join(&caveats, "; ");
    if (*line)
        console_line(console, "caveat  not train-equivalent: %s", line);
    free(line);
    string_list_free(&caveats);
}

static bool submit(const Launcher *launcher, const Launch *launch, const char *text,
                   const Notes *notes, Error *error) {
    char *answer = launcher->submit(launch, text, notes, error);
    if (!answer)
        return false;
    result_line("%s", answer);
    free(answer);
    return true;
}

static bool serve(Console *console, const Option *options, Launch *launch, Error *error) {
    static const Launcher *const LAUNCHERS[] = {[TARGET_LOCAL] = &LOCAL_LAUNCHER,
                                                [TARGET_SLURM] = &SLURM_LAUNCHER,
                                                [TARGET_GKE] = &GKE_LAUNCHER};
    const Launcher *launcher = LAUNCHERS[launch->recipe->launch.target];
    launch->mpirun = mpi_launcher();
    launch->only_writes = options[DRY_RUN].value || options[OUT].value;
    char *text = launcher->write(launch, &console->notes, error);
    if (!text)
        return false;
    recipe_note_open_seq_len(launch->recipe, &console->notes);
    print_job(console, launch);
    const bool has_data = dataset_check_source(launch->recipe, error);
    if (launch->only_writes && !has_data)
        note(&console->notes, "warning: this job would fail, since %s", error->message);
    const bool ok = launch->only_writes
                        ? output_write(options[OUT].value, OUTPUT_JOB, text, error)
                        : has_data && submit(launcher, launch, text, &console->notes, error);
    free(text);
    return ok;
}

static int run_launch(Console *console, int count, char **arguments) {
    Option options[] = {[TARGET] = {"--target", OPTION_VALUE, "launch.target"},
                        [HARDWARE] = {"--hardware", OPTION_VALUE, "cluster.hardware"},
                        [DEVICES] = {"--devices", OPTION_VALUE, "cluster.devices"},
                        [IMAGE] = {"--image", OPTION_VALUE, "launch.image"},
                        [NAME] = {"--name", OPTION_VALUE, "launch.name"},
                        [DRY_RUN] = {"--dry-run", OPTION_FLAG},
                        [OUT] = {"--out", OPTION_VALUE}};
    Draft draft;
    Launch launch = {0};
    Error error;
    const bool ok =
        arguments_parse(&draft, options, OPTION_COUNT, count, arguments, &error) &&
        (!options[DRY_RUN].value || !options[OUT].value ||
         fail_input(&error, "give --dry-run to print it or --out to write it, not both")) &&
        output_check(options[OUT].value, OUTPUT_JOB, &error) &&
        launch_open(&launch, &draft, &console->notes, &error) &&
        serve(console, options, &launch, &error) && output_flush(&error);
    launch_free(&launch);
    draft_free(&draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command LAUNCH_COMMAND = {
    .name = "launch",
    .run = run_launch,
    .usage = "[RECIPE] [key=value ...] [--target local|slurm|gke] [OPTION ...]",
    .summary = "Plan a run, and start it on this machine, Slurm or GKE",
    .details =
        "\n"
        "  --target WHERE    (default: the recipe's launch.target, or local)\n"
        "  --hardware NAME   the cluster's GPUs, from `moxie hardware` (default: "
        "cluster.hardware)\n"
        "  --devices N       (default: cluster.devices, or the fewest that the layout needs)\n"
        "  --image IMAGE     the container image\n"
        "  --name NAME       the job's name\n"
        "  --dry-run         print the manifest or script, and start nothing\n"
        "  --out FILE        write it to that file, and start nothing\n"
        "\nA job that does not fit is refused. The keys under launch, slurm, gke and env say the\n"
        "rest; `moxie help settings` lists them.\n",
};
