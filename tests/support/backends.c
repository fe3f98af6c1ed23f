#include "support/backends.h"

#include "backend/cpu/kernels.h"
#include "base/util.h"

#ifdef __x86_64__
DECLARE_KERNELS(STAND_IN);

// The x86 sets that a processor may lack, best first.
static const CpuKernels STAND_INS[] = {
    KERNEL_SET("amx (emulated)", STAND_IN, AMX),
    KERNEL_SET("avx512bf16 (emulated)", STAND_IN, BF16),
    KERNEL_SET("avx512 (emulated)", STAND_IN, F32),
};

static const CpuKernels *stand_in(int index, int supported) {
    enum { ALL_SETS = 5 };
    return index < min_i64(ALL_SETS - supported, COUNT_OF(STAND_INS)) ? &STAND_INS[index] : NULL;
}
#else
static const CpuKernels *stand_in(int index, int supported) {
    return NULL;
}
#endif

const CpuKernels *testable_kernels(int index) {
    int supported = 0;
    while (cpu_kernels_supported(supported))
        supported++;
    return index < supported ? cpu_kernels_supported(index)
                             : stand_in(index - supported, supported);
}
