// Kernel selection on other processors, which get only the portable kernels.
#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cpu/kernels.h"

static const CpuKernels PORTABLE = KERNEL_SET("portable", PORTABLE, F32);

const CpuKernels *cpu_kernels_supported(int index) {
    return index == 0 ? &PORTABLE : NULL;
}

// Standard C cannot flush subnormal numbers, so they are always kept.
uint32_t subnormals_flush(bool flush) {
    return 0;
}

void subnormals_restore(uint32_t mode) {
}
