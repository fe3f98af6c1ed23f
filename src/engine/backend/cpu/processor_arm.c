// Kernel selection and floating-point modes on 64-bit Arm.
#include <sys/auxv.h>

#include "engine/backend/cpu/cpu.h"
#include "engine/backend/cpu/kernels.h"

DECLARE_KERNELS(NEON);

static const CpuKernels SETS[] = {
    KERNEL_SET("neonbf16", NEON, BF16),
    KERNEL_SET("neon", NEON, F32),
    KERNEL_SET("portable", PORTABLE, F32),
};

enum { HAS_BF16 = 1 << 14 }; // HWCAP2_BF16, which older C libraries lack

const CpuKernels *cpu_kernels_supported(int index) {
    index += !(getauxval(AT_HWCAP2) & HAS_BF16);
    return index < (int)(sizeof SETS / sizeof *SETS) ? &SETS[index] : NULL;
}

enum { FLUSH_TO_ZERO = 1 << 24 };

uint32_t subnormals_flush(bool flush) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    subnormals_restore((uint32_t)(flush ? mode | FLUSH_TO_ZERO : mode & ~(uint64_t)FLUSH_TO_ZERO));
    return (uint32_t)mode;
}

void subnormals_restore(uint32_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)mode) : "memory");
}
