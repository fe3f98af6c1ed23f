// SwiGLU's arithmetic, shared by the standalone kernels and the kernels that fuse it.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

// Accurate to a few ulp, and exactly 0 or 1 for inputs of large magnitude.
__device__ __forceinline__ float fast_sigmoid(float x) {
    return __fdividef(1, 1 + fast_exp2(x * -LOG2_OF_E));
}

__device__ __forceinline__ float swiglu(float gate, float up, float scale) {
    return gate * fast_sigmoid(gate) * up * scale;
}

struct SwigluGradient {
    float gate, up;
    float scale; // this element's contribution to its row's dscale
};

__device__ __forceinline__ SwigluGradient swiglu_gradient(float gate, float up, float scale,
                                                          float dy) {
    const float sigmoid = fast_sigmoid(gate), silu = gate * sigmoid, dproduct = scale * dy;
    return {dproduct * up * fmaf(silu, 1 - sigmoid, sigmoid), dproduct * silu, dy * silu * up};
}

__device__ __forceinline__ Vec8 swiglu(const Vec8 &gates, const Vec8 &ups, float scale) {
    Vec8 out;
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        out.v[i] = swiglu(gates.v[i], ups.v[i], scale);
    return out;
}

// Replaces `gates` and `ups` with their gradients, and returns `dscale` plus their contributions.
__device__ __forceinline__ float to_swiglu_gradients(Vec8 &gates, Vec8 &ups, float scale,
                                                     const Vec8 &dy, float dscale) {
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        const SwigluGradient gradient = swiglu_gradient(gates.v[i], ups.v[i], scale, dy.v[i]);
        gates.v[i] = gradient.gate;
        ups.v[i] = gradient.up;
        dscale += gradient.scale;
    }
    return dscale;
}
