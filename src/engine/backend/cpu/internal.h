// The declarations of the CPU drivers, and the helpers that they share. An op's driver splits its
// work among threads and calls the kernels.
#pragma once

#include "base/util.h"
#include "engine/backend/cpu/kernels.h"
#include "engine/backend/cpu/parallel.h"

#define X(op, Args) void cpu_##op(const Backend *backend, const Args *a, Workspace *workspace);
FOR_EACH_OP(X)
#undef X

static inline const CpuKernels *kernels_of(const Backend *backend) {
    return backend->kernels;
}

// A tensor whose row stride is an odd number of cache lines, which avoids cache set conflicts.
static inline Tensor take_padded(Workspace *workspace, Dtype dtype, int64_t rows, int64_t cols) {
    const int64_t size = dtype_size(dtype), lines = ceil_div(cols * size, CACHE_LINE) | 1;
    return tensor_cols(workspace_tensor(workspace, dtype, rows, lines * CACHE_LINE / size), 0,
                       cols);
}
