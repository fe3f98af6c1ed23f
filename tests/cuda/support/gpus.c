#include "cuda/support/gpus.h"

#include "backend/cuda/cuda.h"
#include "support/check.h"

#pragma weak emulator_settings

EmulatorSettings *emulation(void) {
    return emulator_settings ? emulator_settings() : NULL;
}

Backend gpu_backend(void) {
    Backend backend;
    assert_ok(cuda_backend(&backend, &error));
    return backend;
}

Device gpu_open(int64_t bytes) {
    Device device;
    assert_ok(device_open(&device, gpu_backend(), bytes, &error));
    return device;
}
