// These tests are linked twice: with the emulator, and for a real GPU.
#pragma once

#include "emulator/emulator.h"
#include "engine/backend/device.h"

// NULL on a real GPU.
EmulatorSettings *emulation(void);

Backend gpu_backend(void);
Device gpu_open(int64_t bytes);

// MOXIE_FIXTURES, or else the source's folder.
const char *fixture(const char *name);

// What `run` writes to standard error in a child process if that fails, or else "no error".
const char *failure_output(void (*run)(const void *), const void *context);
