#include "base/host.h"
#include "engine/backend/cpu/internal.h"

#define RUN(op, Args) .op.run = cpu_##op,
#define SIZE(op, Args) .op.size = cpu_##op##_size,
static const OpTable OPS = {FOR_EACH_OP(RUN) FOR_EACH_OP_WITH_WORKSPACE(SIZE)};

const char *cpu_kernels_name(const CpuKernels *kernels) {
    return kernels->name;
}

Backend cpu_backend(const CpuKernels *kernels, int threads) {
    return (Backend){.name = kernels->name,
                     .ops = &OPS,
                     .memory = &HOST_MEMORY,
                     .measure = cpu_measure,
                     .kernels = kernels,
                     .threads = threads,
                     .cache_bytes = max_i64(256 << 10, min_i64(host_cache_bytes(), 2 << 20))};
}
