// SwiGLU for one element, for its own kernels and for those that fuse it.
#pragma once

#include "backend/cuda/kernels/launch.cuh"

// Within a few units in the last place, and exactly 0 or 1 far out.
__device__ __forceinline__ float fast_sigmoid(float x) {
    return __fdividef(1, 1 + fast_exp2(x * -1.44269504F));
}

__device__ __forceinline__ float swiglu(float gate, float up, float scale) {
    return gate * fast_sigmoid(gate) * up * scale;
}

struct SwigluGradient {
    float gate, up;
    float scale; // this element's term of its row's sum
};

__device__ __forceinline__ SwigluGradient swiglu_gradient(float gate, float up, float scale,
                                                          float dy) {
    const float sigmoid = fast_sigmoid(gate), silu = gate * sigmoid, dproduct = scale * dy;
    return {dproduct * up * fmaf(silu, 1 - sigmoid, sigmoid), dproduct * silu, dy * silu * up};
}
