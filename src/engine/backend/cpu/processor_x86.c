// Kernel selection and floating-point modes on x86-64.
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xmmintrin.h>

#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cpu/kernels.h"

DECLARE_KERNELS(AVX2);
DECLARE_KERNELS(AVX512);

// Each set requires all the processor features of the sets after it.
static const CpuKernels SETS[] = {
    KERNEL_SET("amx", AVX512, AMX),        KERNEL_SET("avx512bf16", AVX512, BF16),
    KERNEL_SET("avx512", AVX512, F32),     KERNEL_SET("avx2", AVX2, F32),
    KERNEL_SET("portable", PORTABLE, F32),
};

// Linux lets a process use AMX's tile registers only after it has requested permission.
static bool obtain_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16 && edx & AMX_TILE &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

const CpuKernels *cpu_kernels_supported(int index) {
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    const bool bf16 = avx512 && __builtin_cpu_supports("avx512bf16"), amx = bf16 && obtain_amx();
    index += !amx + !bf16 + !avx512 + !avx2;
    return index < (int)(sizeof SETS / sizeof *SETS) ? &SETS[index] : NULL;
}

enum { FLUSH_RESULTS = 0x8000, FLUSH_INPUTS = 0x40 };

uint32_t subnormals_flush(bool flush) {
    const uint32_t mode = _mm_getcsr(), bits = FLUSH_RESULTS | FLUSH_INPUTS;
    _mm_setcsr(flush ? mode | bits : mode & ~bits);
    return mode;
}

void subnormals_restore(uint32_t mode) {
    _mm_setcsr(mode);
}
