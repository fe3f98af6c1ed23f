#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/gpu.h"

void cuda_check(cudaError_t status, const char *call) {
    if (status == cudaSuccess)
        return;
    fprintf(stderr,
            "moxie: the GPU failed: %s, in %s. An earlier kernel may be the cause, which "
            "CUDA_LAUNCH_BLOCKING=1 shows.\n",
            cudaGetErrorString(status), call);
    abort();
}
