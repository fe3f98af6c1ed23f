#include "support/backends.h"

#include "engine/backend/cpu/kernels.h"
#include "support/check.h"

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

static const CpuKernels *any_kernels(int index) {
    int supported = 0;
    while (cpu_kernels_supported(supported))
        supported++;
    return index < supported ? cpu_kernels_supported(index)
                             : stand_in(index - supported, supported);
}

const CpuKernels *testable_kernels(int index) {
    if (!test_kernels())
        return any_kernels(index);
    for (int i = 0; cpu_kernels_supported(i); i++) {
        if (strcmp(cpu_kernels_name(cpu_kernels_supported(i)), test_kernels()) == 0)
            return index == 0 ? cpu_kernels_supported(i) : NULL;
    }
    fail_test(__FILE__, __LINE__, "MOXIE_TEST_KERNELS: this processor has no %s", test_kernels());
}
