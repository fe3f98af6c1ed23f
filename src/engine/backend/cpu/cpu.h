// The tuned CPU back end: one driver per op, over small kernels built for each instruction set.
#pragma once

#include "engine/backend/backend.h"

typedef struct CpuKernels CpuKernels;

// The sets that this processor can run, best first; NULL past the last.
const CpuKernels *cpu_kernels_supported(int index);
const char *cpu_kernels_name(const CpuKernels *kernels);

Backend cpu_backend(const CpuKernels *kernels, int threads);
