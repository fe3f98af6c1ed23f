#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/commands.h"
#include "train/engine.h"

static bool starts_with(const char *text, const char *start) {
    return strncasecmp(text, start, strlen(start)) == 0;
}

static bool check_arguments(int count, char **arguments, Error *error) {
    for (int i = 0; i < count; i++) {
        const char *argument = arguments[i];
        if (!starts_with(argument, "--json") && !starts_with(argument, "train.threads=") &&
            !starts_with(argument, "train.backend="))
            return fail_input(
                error, "machine takes only train.threads, train.backend and --json, not '%s'",
                argument);
    }
    return true;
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

static int run_machine(Console *console, int count, char **arguments) {
    Option json = {.name = "--json", .is_flag = true};
    Recipe recipe = {0};
    Backend backend;
    Error error;
    const bool ok = check_arguments(count, arguments, &error) &&
                    arguments_read(&recipe, &json, 1, count, arguments, &console->notes, &error) &&
                    backend_choose(&backend, &recipe.train, 1, &error) &&
                    (backend.measure ||
                     fail_input(&error, "train.backend=%s has no peak to measure", backend.name));
    recipe_free(&recipe);
    if (!ok)
        return console_fail(console, &error);
    const Roofline roofline = backend.measure(&backend);
    if (roofline.bytes == 0) {
        error_set(&error, ERROR_RUN, "the system refused the memory to measure the bandwidth in");
        return console_fail(console, &error);
    }
    print_roofline(&backend, roofline, json.value);
    return EXIT_SUCCESS;
}

const Command MACHINE_COMMAND = {
    .name = "machine",
    .run = run_machine,
    .usage = "[train.threads=N] [train.backend=NAME] [--json]",
    .summary = "Measure this machine's matrix peak and memory bandwidth",
    .details = "\nThe peak is the kernels' matrix instruction in a loop that touches no memory. "
               "Without BF16\ninstructions, BF16 products run at the FP32 peak. Bandwidth counts "
               "reads and writes.\n",
};
