#include "engine/backend/cuda/workspace/sizes.h"

const GpuFamily GPU_HOPPER = {"hopper"}, GPU_BLACKWELL = {"blackwell", .native_mxfp8 = true};

Backend cuda_planned(const GpuFamily *family) {
    static const OpTable OPS = {FOR_EACH_CUDA_OP_WITH_WORKSPACE(CUDA_SIZE)};
    return (Backend){
        .name = family->name, .ops = &OPS, .kernels = family, .threads = 1, .fuses_swiglu = true};
}
