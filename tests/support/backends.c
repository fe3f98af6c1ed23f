#include "support/backends.h"

#include "backend/cpu/kernels.h"

static const CpuKernels *stand_in(void) {
#ifdef __x86_64__
    extern const GemmKernels GEMM_BF16_PAIRS_STAND_IN;
    static const CpuKernels KERNELS =
        KERNEL_SET("avx512bf16 (emulated)", AVX512, GEMM_BF16_PAIRS_STAND_IN);
    if (cpu_kernels_supported(0)->rows == KERNELS.rows)
        return &KERNELS;
#endif
    return NULL;
}

const CpuKernels *testable_kernels(int index) {
    if (cpu_kernels_supported(index))
        return cpu_kernels_supported(index);
    return cpu_kernels_supported(index - 1) ? stand_in() : NULL;
}
