// ---- dK without a selection. A thread block keeps a tile of keys and their gradients in
// registers, and streams in the queries that attend to those keys.
#pragma once

#include "engine/backend/cuda/kernels/index_dots.cuh"
#include "engine/backend/cuda/kernels/index_loss.cuh"

constexpr int TILE_THREADS = 128, TILE_KEYS = 16 * TILE_THREADS / WARP, STAGES = 3;

template <int HEADS, int DIM> struct KeyTileShared {
    Tile<TILE_KEYS, DIM> keys;
    struct {
        Tile<HEADS, DIM> heads;
        float dscores[TILE_KEYS], weights[HEADS];
    } stages[STAGES];
};

// Returns the chunk's first query that satisfies `predicate`. All later ones must satisfy it too.
template <typename Predicate>
__device__ __forceinline__ int first_where(const IndexLossChunk &c, Predicate predicate) {
    int low = 0, high = (int)c.queries;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (predicate(c.attended(middle)))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

// `heads` is the indexer's queries, reshaped to one row per head.
template <typename PipelineStage>
__device__ __forceinline__ void fetch_query(PipelineStage &stage, const IndexLossChunk &c,
                                            const Tensor &heads, int query, int first_key) {
    const Tensor &weights = c.args.index.weights;
    const int64_t first_row = (c.first_query + query) * weights.cols;
    fetch_tile<TILE_THREADS>(stage.heads, heads, 0, rows_aligned(heads),
                             [&](int head) { return head < weights.cols ? first_row + head : -1; });
    if (const int head = thread_index() - TILE_KEYS; head < 0) {
        const AttendedKeys attended = c.attended(query);
        const int slot = first_key + thread_index() - attended.start;
        const bool seen = slot >= 0 && slot < attended.count;
        cp_async_4(&stage.dscores[thread_index()],
                   row_of<float>(c.ws.scores, query) + (seen ? slot : 0), seen ? 4 : 0);
    } else if (head < (int)(sizeof stage.weights / sizeof(float))) {
        const bool present = head < weights.cols;
        cp_async_4(&stage.weights[head],
                   row_of<float>(weights, 0) + first_row + (present ? head : 0), present ? 4 : 0);
    }
}

template <int HEADS, int DIM>
__global__ void __launch_bounds__(TILE_THREADS, 2)
    indexer_backward_dk(const __grid_constant__ IndexLossChunk c,
                        const __grid_constant__ Tensor heads, int keys_from) {
    auto &s = shared<KeyTileShared<HEADS, DIM>>();
    const Tensor &all_keys = c.args.index.keys, &dkeys = c.args.dkeys;
    const int first_key = keys_from + (int)blockIdx.x * TILE_KEYS, own = 16 * warp_index();
    const int first = first_where(c, [&](AttendedKeys a) { return a.start + a.count > first_key; }),
              end =
                  first_where(c, [&](AttendedKeys a) { return a.start >= first_key + TILE_KEYS; });
    if (first >= end)
        return;
    fetch_tile<TILE_THREADS>(s.keys, all_keys, 0, rows_aligned(all_keys), [&](int r) {
        return first_key + r < all_keys.rows ? first_key + r : -1;
    });
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    Fragment keys[DIM / 16];
#pragma unroll
    for (int k = 0; k < DIM / 16; k++)
        keys[k] = load_a_mk(s.keys, own, 16 * k);
    Accum sums[DIM / 16] = {};
#pragma unroll 1
    for (int ahead = first; ahead < end + STAGES - 1; ahead++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        if (ahead < end)
            fetch_query(s.stages[ahead % STAGES], c, heads, ahead, first_key);
        cp_async_commit();
        if (ahead < first + STAGES - 1)
            continue;
        const auto &stage = s.stages[(ahead + 1) % STAGES];
        Accum dots[HEADS / 16] = {};
        compute_dots(dots, stage.heads, [&](int k) { return keys[k]; });
#pragma unroll
        for (int k = 0; k < HEADS / 16; k++) {
            const Fragment ddots = ddots_of(dots[k], stage.dscores + own, stage.weights + 16 * k);
#pragma unroll
            for (int n = 0; n < DIM / 16; n++)
                warp_mma(sums[n], ddots, load_b_kn(stage.heads, 16 * k, 16 * n));
        }
    }
#pragma unroll
    for (int i = 0; i < DIM / 2; i++) {
        const int key = first_key + own + accum_row(i % 4),
                  col = i / 8 * 16 + accum_col(i / 4 % 2, i);
        if (key < dkeys.rows && col < dkeys.cols)
            row_of<float>(dkeys, key)[col] += sums[i / 8].v[i / 4 % 2][i % 4];
    }
}
