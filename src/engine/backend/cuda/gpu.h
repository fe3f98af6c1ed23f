// What the back end's own files share: the open GPU, and each op's launcher.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

// Every op and copy is on this stream, so workspace can be reused as soon as an op is launched.
#define COMPUTE_STREAM cudaStreamPerThread

// A GPU that has failed cannot go on, so this ends the process with the runtime's words.
#define CUDA_CHECK(call) cuda_check(call, #call)
void cuda_check(cudaError_t status, const char *call);

typedef struct {
    int multiprocessors; // may size a grid, but never changes the order of a sum
    struct UploadRing *uploads;
    struct CublasLt *cublas; // cuBLASLt
} Gpu;

static inline Gpu *gpu_of(const Backend *backend) {
    return (Gpu *)backend->state;
}

extern const MemoryTable GPU_MEMORY;

// Reads a small tensor without waiting for the work that is launched between these two calls. The
// host's copy is there once the second returns, and lasts until the next upload or peek.
const void *readback_start(const Backend *backend, Tensor tensor);
void readback_wait(const Backend *backend);

Roofline cuda_measure(const Backend *backend, Effort effort);

#define X(op, Args) void cuda_##op(const Backend *, const Args *, Workspace *);
FOR_EACH_OP(X)
#undef X

#ifdef __cplusplus
}
#endif
