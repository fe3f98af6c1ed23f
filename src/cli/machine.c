#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/outputs.h"
#include "engine/backend/choose.h"
#include "engine/step/engine.h"
#include "tools/plan/calibrate.h"
#include "tools/plan/local.h"

enum { JSON, SAVE, OUT, OPTION_COUNT };

static bool check_arguments(const Draft *draft, const Option *options, Error *error) {
    const char *stranger = draft->name;
    for (size_t i = 0; i < draft->overrides.count; i++) {
        const char *argument = draft->overrides.items[i];
        if (!starts_with_any_case(argument, "train.threads=") &&
            !starts_with_any_case(argument, "train.backend=") &&
            !starts_with_any_case(argument, "device="))
            stranger = argument;
    }
    if (stranger)
        return fail_input(
            error,
            "machine takes only train.threads, train.backend, device and its options, not '%s'",
            stranger);
    return !options[SAVE].value || !draft->overrides.count ||
           fail_input(
               error,
               "--save is for the whole machine with its best kernels; use --out FILE with %s",
               draft->overrides.items[0]);
}

static void print_roofline(const Backend *backend, Roofline r, bool json) {
    if (json)
        printf("{\"kernels\": \"%s\", \"threads\": %d, \"bf16_flops_per_s\": %.4g, "
               "\"fp32_flops_per_s\": %.4g, \"memory_bytes_per_s\": %.4g}\n",
               backend->name, backend->threads, r.bf16_flops, r.f32_flops, r.bytes);
    else
        printf("kernels    %s\nthreads    %d\nBF16 peak  %.0f GFLOP/s\nFP32 peak  %.0f GFLOP/s\n"
               "memory     %.1f GB/s\n",
               backend->name, backend->threads, r.bf16_flops / 1e9, r.f32_flops / 1e9,
               r.bytes / 1e9);
}

// `*path` stays NULL unless the profile is to be saved as this machine's.
static bool find_home(const Option *save, char **path, Error *error) {
    char *folder = save->value ? hardware_folder() : NULL;
    const bool ok =
        !save->value ||
        (folder ? folder_create(folder, error)
                : fail_input(error, "--save needs HOME or XDG_CONFIG_HOME; or use --out FILE"));
    if (ok && folder)
        *path = string_format("%s/" LOCAL_HARDWARE ".yaml", folder);
    free(folder);
    return ok;
}

static bool write_profile(Console *console, const Backend *backend, Roofline roofline,
                          const char *home, const char *out, Error *error) {
    console_line(
        console,
        "timing the ops, which takes half a minute on two fast cores; keep the machine idle");
    Hardware hardware = local_hardware(backend, roofline);
    bool ok = calibrate(&hardware, backend, &FULL_CALIBRATION, &console->notes, error);
    const char *paths[] = {home, out};
    for (size_t i = 0; ok && i < COUNT_OF(paths); i++) {
        ok = !paths[i] || output_profile(paths[i], &hardware, error);
        if (ok && paths[i])
            console_line(console, "the profile is in %s", paths[i]);
    }
    hardware_free(&hardware);
    return ok;
}

static bool measure(Console *console, const Backend *backend, const Option *options, Error *error) {
    const char *out = options[OUT].value;
    char *home = NULL;
    if (!backend->measure)
        return fail_input(error, "train.backend=%s has no peak to measure", backend->name);
    if (!output_check(out, OUTPUT_PROFILE, error) || !find_home(&options[SAVE], &home, error) ||
        !output_check(home, OUTPUT_PROFILE, error)) {
        free(home);
        return false;
    }
    const Roofline roofline = backend->measure(backend, EFFORT_FULL);
    if (roofline.bytes > 0)
        print_roofline(backend, roofline, options[JSON].value);
    fflush(stdout);
    const bool ok =
        (roofline.bytes > 0 ||
         fail_run(error, "the system refused the memory to measure the bandwidth in")) &&
        ((!home && !out) || write_profile(console, backend, roofline, home, out, error));
    free(home);
    return ok;
}

static bool check_device(const Recipe *recipe, const Option *options, const Notes *notes,
                         Error *error) {
    if (recipe->train.device == DEVICE_CPU)
        return true;
    if (recipe_gives(recipe, "train.threads") || recipe_gives(recipe, "train.backend"))
        note(notes, "train.threads and train.backend have no effect with device=cuda");
    return !options[OUT].value ||
           fail_input(error, "--out is for CPUs; a GPU's profile is written by hand, or shipped");
}

static int run_machine(Console *console, int count, char **arguments) {
    Option options[OPTION_COUNT] = {
        {"--json", OPTION_FLAG}, {"--save", OPTION_FLAG}, {"--out", OPTION_VALUE}};
    Draft draft;
    Recipe recipe = {0};
    Backend backend;
    Error error;
    const bool ok = arguments_parse(&draft, options, OPTION_COUNT, count, arguments, &error) &&
                    check_arguments(&draft, options, &error) &&
                    draft_load(&draft, &recipe, &console->notes, &error) &&
                    check_device(&recipe, options, &console->notes, &error) &&
                    backend_choose(&backend, &recipe.train, 1, &error) &&
                    measure(console, &backend, options, &error);
    recipe_free(&recipe);
    draft_free(&draft);
    return ok ? EXIT_SUCCESS : console_fail(console, &error);
}

const Command MACHINE_COMMAND = {
    .name = "machine",
    .run = run_machine,
    .usage = "[device=cuda] [train.threads=N] [train.backend=NAME] [--json] [--save] [--out FILE]",
    .summary = "Measure this machine, and with --save make it known to plan",
    .details = "\nThe peak is the kernels' matrix instruction in a loop that touches no memory. "
               "Without BF16\ninstructions, BF16 products run at the FP32 peak. Bandwidth counts "
               "reads and writes. A GPU's\npeak is its best square product.\n\n"
               "  --save      also time every op, and keep that as the hardware profile `local`\n"
               "  --out FILE  the same, written to a file for `moxie plan --hardware FILE`\n",
};
