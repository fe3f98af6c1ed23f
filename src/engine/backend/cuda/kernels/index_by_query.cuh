// ---- dQ and dweights on tensor cores, with one thread block per query. With a selection, also dK.
#pragma once

#include "engine/backend/cuda/kernels/index_dots.cuh"
#include "engine/backend/cuda/kernels/index_loss.cuh"
#include "engine/backend/cuda/kernels/key_rows.cuh"

// Returns the index of a (query, slot) pair, where the query is blockIdx.x within the chunk.
__device__ __forceinline__ int64_t pair_index(const IndexLossChunk &c, int slot) {
    return blockIdx.x * c.ws.scores.cols + slot;
}

constexpr int THREADS = 256, WARPS = THREADS / WARP, KEYS = 16 * WARPS;

template <int HEADS, int DIM> struct QueryShared {
    // Within each 32 columns, pair 4 i + j is stored at 4 j + i. That makes a lane's output columns
    // 8 adjacent ones, and likewise the columns that it reads from a key.
    Tile<HEADS, DIM> heads;
    Tile<KEYS, DIM> keys[2];
    Tile<KEYS, HEADS> ddots;
    float dscores[2][KEYS], weights[HEADS], dweights[WARPS][HEADS];
};

template <int HEADS, int DIM>
__device__ __forceinline__ void load_query(QueryShared<HEADS, DIM> &s, const IndexerTopkArgs &a,
                                           int64_t query) {
    const int heads = (int)a.weights.cols, width = (int)a.keys.cols;
#pragma unroll 1
    for (int i = thread_index(); i < HEADS * DIM / VEC8; i += THREADS) {
        const int head = i / (DIM / VEC8), col = i % (DIM / VEC8) * VEC8,
                  left = head < heads ? width - col : 0;
        const uint16_t *from = row_of<uint16_t>(a.queries, query) + head * width + col;
        const uint4 bits = left >= VEC8 && is_aligned(from, 16)
                               ? *reinterpret_cast<const uint4 *>(from)
                               : load_chunk_unaligned(from, left);
        uint32_t *to =
            reinterpret_cast<uint32_t *>(&s.heads.at[head][col / 32 * 32]) + col / VEC8 % 4;
        to[0] = bits.x, to[4] = bits.y, to[8] = bits.z, to[12] = bits.w;
    }
    if (const int head = thread_index(); head < HEADS)
        s.weights[head] = head < heads ? row_of<float>(a.weights, query)[head] : 0;
}

// Two threads copy each key.
template <int HEADS, int DIM>
__device__ __forceinline__ void fetch_keys(QueryShared<HEADS, DIM> &s, const IndexLossChunk &c,
                                           int first_slot, int key) {
    const Tensor &keys = c.args.index.keys;
    const int row = thread_index() / 2, half = thread_index() % 2, stage = first_slot / KEYS % 2;
    const uint16_t *from = row_of<uint16_t>(keys, max(key, 0));
    uint16_t *to = s.keys[stage].at[row];
    if (rows_aligned(keys) && keys.cols == DIM) {
#pragma unroll
        for (int col = 0; col < DIM; col += 2 * VEC8)
            cp_async_16(to + half * VEC8 + col, from + half * VEC8 + col, key < 0 ? 0 : 16);
    } else {
#pragma unroll 1
        for (int col = half * VEC8; col < DIM; col += 2 * VEC8)
            fetch_chunk(to + col, col < keys.cols ? from + col : from,
                        key < 0 ? 0 : (int)keys.cols - col, rows_aligned(keys));
    }
    if (half)
        cp_async_4(&s.dscores[stage][row],
                   row_of<float>(c.ws.scores, blockIdx.x) + (key < 0 ? 0 : first_slot + row),
                   key < 0 ? 0 : 4);
    cp_async_commit();
}

__device__ __forceinline__ void atomic_add_dk(const Tensor &dkeys, int key, int col,
                                              const Vec8 &o) {
    float *to = row_of<float>(dkeys, key) + col;
    if (col + VEC8 <= dkeys.cols && is_aligned(to, 16)) {
        add_atomically(to, o.v[0], o.v[1], o.v[2], o.v[3]);
        add_atomically(to + 4, o.v[4], o.v[5], o.v[6], o.v[7]);
        return;
    }
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        if (col + i < dkeys.cols)
            atomicAdd(to + i, o.v[i]);
    }
}

// Writes this query's contribution to the gradients of the warp's keys.
template <int HEADS, int DIM>
__device__ __forceinline__ void write_dk(const IndexLossChunk &c, const AttendedKeys &attended,
                                         int first_slot, const Fragment (&ddots)[HEADS / 16],
                                         const Tile<HEADS, DIM> &heads) {
#pragma unroll 1
    for (int first = 0; first < c.args.dkeys.cols; first += 32) {
        Accum sums[2] = {};
#pragma unroll
        for (int i = 0; i < HEADS / 8; i++)
            warp_mma(sums[i % 2], ddots[i / 2], load_b_kn(heads, i / 2 * 16, first + i % 2 * 16));
#pragma unroll
        for (int lower = 0; lower < 4; lower += 2) {
            const int slot = first_slot + accum_row(lower), col = first + lane_index() % 4 * VEC8;
            Vec8 o;
#pragma unroll
            for (int i = 0; i < VEC8; i++)
                o.v[i] = sums[i / 4].v[i / 2 % 2][lower + i % 2];
            if (slot >= attended.count || col >= c.args.dkeys.cols)
                continue;
            if (c.ws.dk_method == DK_ATOMICS)
                atomic_add_dk(c.args.dkeys, attended.key(slot), col, o);
            else
                store_dk_partial(c.ws.dk_partials, pair_index(c, slot), col, o);
        }
    }
}

// Processes the warp's keys of one tile. dweights[h] is a partial sum for head accum_col(h / 2, h).
template <int HEADS, int DIM>
__device__ __forceinline__ void
backward_warp_keys(QueryShared<HEADS, DIM> &s, float (&dweights)[HEADS / 4],
                   const IndexLossChunk &c, const AttendedKeys &attended, int first_slot) {
    const int row = 16 * warp_index(), stage = first_slot / KEYS % 2;
    const float *dscores = s.dscores[stage] + row;
    const uint16_t *own = &s.keys[stage].at[row + lane_index() / 4][lane_index() % 4 * VEC8];
    Accum dots[HEADS / 16] = {};
    uint4 upper = {}, lower = {};
    compute_dots(dots, s.heads, [&](int k) -> Fragment {
        if (k % 2)
            return {{upper.z, lower.z, upper.w, lower.w}};
        upper = *reinterpret_cast<const uint4 *>(own + 16 * k);
        lower = *reinterpret_cast<const uint4 *>(own + 16 * k + 8 * (DIM + VEC8));
        return {{upper.x, lower.x, upper.y, lower.y}};
    });
    Fragment ddots[HEADS / 16];
#pragma unroll
    for (int n = 0; n < HEADS / 16; n++) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &dweight = dweights[4 * n + i / 4 * 2 + i % 2];
            dweight = fmaf(dscores[accum_row(i % 4)], fmaxf(dots[n].v[i / 4][i % 4], 0), dweight);
        }
        ddots[n] = ddots_of(dots[n], dscores, s.weights + 16 * n);
        stmatrix(&s.ddots.at[row + lane_index() % 16][16 * n + lane_index() / 16 * 8], ddots[n].r);
    }
    if (c.ws.dk_method != DK_KEY_TILES)
        write_dk(c, attended, first_slot + row, ddots, s.heads);
}

// For dqueries, each warp accumulates 16 columns of all the heads.
template <int HEADS, int DIM>
__global__ void __launch_bounds__(THREADS, HEADS > 32 ? 1 : 2)
    indexer_backward_dq(const __grid_constant__ IndexLossChunk c) {
    auto &s = shared<QueryShared<HEADS, DIM>>();
    const int64_t query = c.first_query + blockIdx.x;
    const int heads = (int)c.args.dweights.cols, width = (int)c.args.dkeys.cols,
              own = 16 * warp_index();
    const AttendedKeys attended = c.attended(blockIdx.x);
    fetch_keys(s, c, 0, attended.key(thread_index() / 2));
    load_query(s, c.args.index, query);
    int next_key = attended.key(KEYS + thread_index() / 2);
    Accum dqueries[HEADS / 16] = {};
    float dweights[HEADS / 4] = {};
    for (int first = 0; first < attended.count; first += KEYS) {
        cp_async_wait<0>();
        __syncthreads();
        if (first + KEYS < attended.count)
            fetch_keys(s, c, first + KEYS, next_key);
        next_key = attended.key(first + 2 * KEYS + thread_index() / 2);
        if (first + own < attended.count)
            backward_warp_keys(s, dweights, c, attended, first);
        __syncthreads();
        for (int k = 0; own < width && k < min(KEYS, attended.count - first); k += 16) {
            const Fragment keys = load_b_kn(s.keys[first / KEYS % 2], k, own);
#pragma unroll
            for (int m = 0; m < HEADS / 16; m++)
                warp_mma(dqueries[m], load_a_km(s.ddots, k, 16 * m), keys);
        }
    }
#pragma unroll
    for (int i = 0; i < HEADS / 2; i++) {
        const int head = i / 8 * 16 + accum_row(i % 4), col = own + accum_col(i / 4 % 2, i);
        if (head < heads && col < width)
            row_of<uint16_t>(c.args.dqueries, query)[head * width + col] =
                (uint16_t)pack_bf16(dqueries[i / 8].v[i / 4 % 2][i % 4], 0);
    }
    const int warps = min(WARPS, (attended.count + 15) / 16);
    if (warp_index() < warps) {
#pragma unroll
        for (int h = 0; h < HEADS / 4; h++) {
#pragma unroll
            for (int distance = 4; distance < WARP; distance *= 2)
                dweights[h] += __shfl_xor_sync(ALL_LANES, dweights[h], distance);
            if (lane_index() < 4)
                s.dweights[warp_index()][accum_col(h / 2, h)] = dweights[h];
        }
    }
    __syncthreads();
    if (thread_index() < heads) {
        float sum = 0;
        for (int warp = 0; warp < warps; warp++)
            sum += s.dweights[warp][thread_index()];
        row_of<float>(c.args.dweights, query)[thread_index()] = sum;
    }
}
