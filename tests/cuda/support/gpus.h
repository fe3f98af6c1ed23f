// Helpers for the GPU tests, which are linked twice: with the emulator, and for a real GPU.
#pragma once

#include "emulator/emulator.h"
#include "engine/backend/device.h"

// Returns the emulator's settings, or NULL on a real GPU.
EmulatorSettings *emulation(void);

Backend gpu_backend(void);
Device gpu_open(int64_t bytes);

// Returns the path of a fixture under MOXIE_FIXTURES, or by default under the source tree.
const char *fixture(const char *name);

// Calls `run` in a child process. Returns the name of the signal that killed it, its standard error
// if it failed, or else "no error".
const char *failure_output(void (*run)(const void *), const void *context);
