// The optimized CPU back end. Each op has a driver, which splits the work among threads and calls
// kernels that are compiled for each instruction set.
#pragma once

#include "engine/backend/backend.h"

typedef struct CpuKernels CpuKernels; // defined in kernels.h

// Returns the index-th kernel set that this processor can run, fastest first, or NULL past the end.
const CpuKernels *cpu_kernels_supported(int index);
const char *cpu_kernels_name(const CpuKernels *kernels);

Backend cpu_backend(const CpuKernels *kernels, int threads);
