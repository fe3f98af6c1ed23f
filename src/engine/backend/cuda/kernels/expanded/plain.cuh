// Expanded attention in FP32 arithmetic, for F32 and for heads too wide for tiles. Each result is
// a weighted sum of rows, and finds its weights afresh.
#pragma once

#include <float.h>

#include "engine/backend/cuda/kernels/expanded/heads.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace expanded {

template <typename T> __device__ __forceinline__ float dot_of(const T *a, const T *b, int count) {
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        if constexpr (sizeof(T) == sizeof(float))
            sum = fmaf(a[i], b[i], sum);
        else
            sum = fmaf(bf16_to_f32(a[i]), bf16_to_f32(b[i]), sum);
    }
    return sum;
}

struct Pair {
    int query_row, key_row, head;
};

__device__ __forceinline__ float dot(const Part &of_query, const Part &of_key, Pair at) {
    const int count = (int)of_query.first.cols;
    if (of_query.first.dtype == DTYPE_F32)
        return dot_of(of_query.row<float>(at.query_row, at.head),
                      of_key.row<float>(at.key_row, at.head), count);
    return dot_of(of_query.row<uint16_t>(at.query_row, at.head),
                  of_key.row<uint16_t>(at.key_row, at.head), count);
}

// As unsigned numbers, the -1s that end a selection are in order too.
__device__ __forceinline__ bool is_selected(const Tensor &selection, Pair at) {
    if (!selection.data)
        return true;
    const uint32_t *keys = row_of<uint32_t>(selection, at.query_row);
    int low = 0;
    for (int high = (int)selection.cols - 1; low < high;) {
        const int middle = (low + high) / 2;
        if (keys[middle] < (uint32_t)at.key_row)
            low = middle + 1;
        else
            high = middle;
    }
    return keys[low] == (uint32_t)at.key_row;
}

// Of a key that is not after the query.
__device__ __forceinline__ float logit(const Problem &p, Pair at) {
    if (at.key_row < p.sequences.starts[at.query_row] || !is_selected(p.selection, at))
        return -INFINITY;
    return p.scale *
           (dot(p.x.own_queries, p.x.own_keys, at) + dot(p.x.shared_queries, p.x.shared_keys, at));
}

// A warp for each query and head.
static __global__ void find_logsumexp(const __grid_constant__ Problem p) {
    const Sequences &s = p.sequences;
    const int row = (int)blockIdx.x / p.heads, head = (int)blockIdx.x % p.heads,
              last = s.key_row(row / s.queries, s.last_key(row % s.queries));
    float most = -FLT_MAX, sum = 0;
    for (int key = s.starts[row] + lane_index(); key <= last; key += WARP) {
        const float x = logit(p, {row, key, head}), next = fmaxf(most, x);
        sum = sum * expf(most - next) + expf(x - next);
        most = next;
    }
    const float largest = warp_max(most);
    sum = warp_sum(sum * expf(most - largest));
    if (lane_index() == 0) {
        p.logsumexp[blockIdx.x] = largest + logf(sum);
        if (p.largest)
            p.largest[blockIdx.x] = largest;
    }
}

enum Weights { PROBABILITIES, LOGIT_GRADIENTS };

__device__ __forceinline__ float weight_of(const Problem &p, Weights weights, Pair at) {
    const int64_t statistic = (int64_t)at.query_row * p.heads + at.head;
    const float probability = expf(logit(p, at) - p.logsumexp[statistic]);
    if (weights == PROBABILITIES || probability == 0)
        return probability;
    return p.scale * probability * (dot(p.d.out, p.x.values, at) - p.means[statistic]);
}

// out = the weights times x. One has a row for each query, and the other for each key.
struct Mixture {
    Part out, x;
    Weights weights;
    bool out_is_keys;
    int summed_heads; // all, if they share `out`, and otherwise 1
};

constexpr int MIXED_COLS = WARP * VEC8;

// A warp for each row and head of `out`, and each MIXED_COLS of its columns.
static __global__ void mix_rows(const __grid_constant__ Problem p,
                                const __grid_constant__ Mixture m) {
    float(&weights)[WARP] = shared<float[WARP]>();
    const Sequences &s = p.sequences;
    const int heads = p.heads / m.summed_heads, row = (int)blockIdx.x / heads,
              out_head = (int)blockIdx.x % heads;
    const int first = m.out_is_keys ? s.query_row(row / s.keys, s.queries_before(row % s.keys))
                                    : s.starts[row],
              end = m.out_is_keys ? s.query_row(row / s.keys, s.queries)
                                  : s.key_row(row / s.queries, s.last_key(row % s.queries)) + 1;
    const int col = (int)blockIdx.y * MIXED_COLS + lane_index() * VEC8,
              cols = min(VEC8, (int)m.out.first.cols - col);
    float sums[VEC8] = {};
    for (int head = out_head; head < out_head + m.summed_heads; head++) {
        for (int batch = first; batch < end; batch += WARP) {
            const int other = batch + lane_index();
            if (other < end)
                weights[lane_index()] = weight_of(
                    p, m.weights, m.out_is_keys ? Pair{other, row, head} : Pair{row, other, head});
            __syncwarp();
#pragma unroll 1
            for (int i = 0; cols > 0 && i < min(WARP, end - batch); i++) {
                const float weight = weights[i];
#pragma unroll
                for (int j = 0; j < VEC8; j++) {
                    if (weight == 0 || j >= cols)
                        break;
                    sums[j] = fmaf(weight, load(m.x.first, batch + i, head * m.x.step + col + j),
                                   sums[j]);
                }
            }
            __syncwarp();
        }
    }
#pragma unroll
    for (int j = 0; j < VEC8; j++) {
        if (j < cols)
            store(m.out.first, row, out_head * m.out.step + col + j, sums[j]);
    }
}

inline void mix(const Problem &p, const Mixture &m) {
    const Tensor out = m.out.first;
    launch(mix_rows,
           {{out.rows * (p.heads / m.summed_heads), ceil_div(out.cols, MIXED_COLS)},
            WARP,
            sizeof(float[WARP])},
           p, m);
}

inline void attend_plainly(const Problem &p) {
    launch(find_logsumexp, {{p.x.out.first.rows * p.heads}, WARP}, p);
    mix(p, {p.x.out, p.x.values, PROBABILITIES, false, 1});
}

inline void go_back_plainly(const Problem &p) {
    mix(p, {p.d.own_queries, p.x.own_keys, LOGIT_GRADIENTS, false, 1});
    mix(p, {p.d.shared_queries, p.x.shared_keys, LOGIT_GRADIENTS, false, 1});
    mix(p, {p.d.own_keys, p.x.own_queries, LOGIT_GRADIENTS, true, 1});
    mix(p, {p.d.shared_keys, p.x.shared_queries, LOGIT_GRADIENTS, true, p.heads});
    mix(p, {p.d.values, p.d.out, PROBABILITIES, true, 1});
}

} // namespace expanded
