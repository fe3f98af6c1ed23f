#include "tools/plan/local.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/shipped.h"
#include "engine/backend/choose.h"
#include "engine/backend/cuda/cuda.h"
#include "run/train/footprint.h"
#include "tools/plan/plan.h"

static double four_digits(double value) {
    const double scale = pow(10, 3 - floor(log10(value)));
    return round(value * scale) / scale;
}

static double available_gib(const Backend *backend) {
    return (double)backend->memory->available() / 0x1p30;
}

Hardware local_hardware(const Backend *backend, Roofline roofline) {
    Hardware h = hardware_default(HARDWARE_CPU);
    h.name = string_copy(LOCAL_HARDWARE);
    h.is_local = true;
    h.memory_gib = four_digits(available_gib(backend));
    h.memory_gb_per_s = four_digits(roofline.bytes / 1e9);
    h.bf16_tflops = four_digits(roofline.bf16_flops / 1e12);
    h.fp32_tflops = four_digits(roofline.f32_flops / 1e12);
    h.cpu.kernels = string_copy(backend->name);
    h.cpu.threads = backend->threads;
    hardware_complete(&h);
    return h;
}

// Machines may share a home folder.
static bool suits(const Hardware *stored, const Backend *backend, const Notes *notes) {
    const char *kernels = stored->cpu.kernels ? stored->cpu.kernels : "no";
    const bool same = stored->kind == HARDWARE_CPU && stored->cpu.threads == backend->threads &&
                      strcasecmp(kernels, backend->name) == 0;
    if (!same)
        note(notes,
             "the stored profile of this machine is of %s kernels on %lld threads, not %s on %d, "
             "so it is not used",
             kernels, (long long)stored->cpu.threads, backend->name, backend->threads);
    return same;
}

static bool find_local(Hardware *hardware, const Backend *backend, const Notes *notes,
                       Error *error) {
    char *path = hardware_own_file(LOCAL_HARDWARE);
    const bool stored = path, read = stored && hardware_read(hardware, path, notes, error);
    free(path);
    if (stored && !read)
        return fail_within(error, "`moxie machine --save` can replace this machine's profile");
    if (!stored || !suits(hardware, backend, notes)) {
        const Roofline roofline = backend->measure(backend, EFFORT_GLANCE);
        if (roofline.bytes == 0)
            return fail_run(error, "the system refused the memory to measure the bandwidth in");
        hardware_free(hardware);
        *hardware = local_hardware(backend, roofline);
    }
    free(hardware->name);
    hardware->name = string_copy(LOCAL_HARDWARE);
    hardware->is_local = true;
    hardware->memory_gib = available_gib(backend);
    return true;
}

// The shipped profile that a word of the GPU's name has, with the memory that is free now.
static bool find_local_gpu(Hardware *hardware, const Recipe *recipe, const Notes *notes,
                           Error *error) {
    Backend backend;
    if (!backend_choose(&backend, &recipe->train, 1, error))
        return fail_within(error, "a plan for another machine's GPU needs --hardware");
    char *name = cuda_gpu_name(), *words = string_copy(name), *rest = words;
    const ShippedFile *file = NULL;
    while (rest && !file)
        file = shipped_find(SHIPPED_HARDWARE, strsep(&rest, " -"));
    const bool ok =
        file ? hardware_read(hardware, file->name, notes, error)
             : fail_input(error, "there is no profile of this GPU (%s); name one with --hardware",
                          name);
    hardware->memory_gib = available_gib(&backend);
    hardware->runtime_gib = (double)gpu_allowance((int)recipe_devices(recipe)) / 0x1p30;
    free(words);
    free(name);
    return ok;
}

bool hardware_for(Hardware *hardware, const Recipe *recipe, const Notes *notes, Error *error) {
    const char *name = recipe->cluster.hardware;
    *hardware = (Hardware){0};
    if (name && strcasecmp(name, LOCAL_HARDWARE) != 0)
        return hardware_read(hardware, name, notes, error) ||
               fail_within(error, "cluster.hardware");
    if (recipe->train.device == DEVICE_CUDA)
        return find_local_gpu(hardware, recipe, notes, error);
    Backend backend;
    if (!backend_choose(&backend, &(TrainSettings){.backend = recipe->train.backend}, 1, error))
        return false;
    if (!backend.measure) {
        note(notes, "the forecast is for the tuned kernels, not train.backend=%s", backend.name);
        REQUIRE(backend_choose(&backend, &(TrainSettings){.backend = (char[]){"auto"}}, 1, error));
    }
    return find_local(hardware, &backend, notes, error);
}
