#include <xmmintrin.h>

#include "backend/cpu/kernels.h"

static const CpuKernels AVX512_BF16 = KERNEL_SET("avx512bf16", AVX512, GEMM_BF16_PAIRS);
static const CpuKernels AVX512 = KERNEL_SET("avx512", AVX512, GEMM_F32_AVX512);
static const CpuKernels AVX2 = KERNEL_SET("avx2", AVX2, GEMM_F32_AVX2);
static const CpuKernels PORTABLE = KERNEL_SET("portable", PORTABLE, GEMM_F32_PORTABLE);

const CpuKernels *cpu_kernels_supported(int index) {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const CpuKernels *supported[4];
    int count = 0;
    if (avx512 && __builtin_cpu_supports("avx512bf16"))
        supported[count++] = &AVX512_BF16;
    if (avx512)
        supported[count++] = &AVX512;
    if (avx2)
        supported[count++] = &AVX2;
    supported[count++] = &PORTABLE;
    return index < count ? supported[index] : NULL;
}

enum { FLUSH_RESULTS = 0x8000, FLUSH_INPUTS = 0x40 };

uint32_t subnormals_keep(void) {
    const uint32_t mode = _mm_getcsr();
    _mm_setcsr(mode & ~(uint32_t)(FLUSH_RESULTS | FLUSH_INPUTS));
    return mode;
}

uint32_t subnormals_flush(void) {
    const uint32_t mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSH_RESULTS | FLUSH_INPUTS);
    return mode;
}

void subnormals_restore(uint32_t mode) {
    _mm_setcsr(mode);
}
