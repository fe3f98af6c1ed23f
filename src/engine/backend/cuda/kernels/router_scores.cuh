#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

constexpr float MIN_DIVISOR = 1e-20F;

// Computes one token's router scores on demand. The whole warp must construct it together.
template <typename Real> struct RouterScores {
    const float *logits;
    bool softmax;
    Real largest = 0, sum = 0;

    __device__ RouterScores(const RouteArgs &a, int64_t t)
        : logits(row_of<float>(a.logits, t)), softmax(a.rule.softmax) {
        if (!softmax)
            return;
        float lane_max = -INFINITY;
        for (int e = lane_index(); e < a.logits.cols; e += WARP)
            lane_max = fmaxf(lane_max, logits[e]);
        largest = warp_max(lane_max);
#pragma unroll 1
        for (int e = lane_index(); e < a.logits.cols; e += WARP)
            sum += exp(logits[e] - largest);
        sum = warp_sum(sum);
    }

    __device__ Real operator[](int e) const {
        const Real power = exp(softmax ? logits[e] - largest : -logits[e]);
        return (softmax ? power : 1) / (softmax ? sum : 1 + power);
    }

    // Returns d(score) / d(logit) for one expert, leaving out the path through the softmax's sum.
    __device__ Real derivative(Real score) const {
        return softmax ? score : score * (1 - score);
    }
};
