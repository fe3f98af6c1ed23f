// These tests are linked twice: with the emulator, and for a real GPU.
#pragma once

#include "backend/device.h"
#include "emulator/emulator.h"

// NULL on a real GPU.
EmulatorSettings *emulation(void);

Backend gpu_backend(void);
Device gpu_open(int64_t bytes);
