#include "engine/backend/cuda/check.h"

#include <stdio.h>
#include <stdlib.h>

#include "engine/backend/cuda/gpu.h"

void gpu_failed(const char *message, const char *call) {
    fprintf(stderr,
            "moxie: the GPU failed: %s, in %s. An earlier kernel may be the cause, which "
            "CUDA_LAUNCH_BLOCKING=1 shows.\n",
            message, call);
    abort();
}

void cuda_check(cudaError_t status, const char *call) {
    if (status != cudaSuccess)
        gpu_failed(cudaGetErrorString(status), call);
}
