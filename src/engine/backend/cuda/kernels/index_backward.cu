// The indexer's backward pass: computes dQ, dK and dweights from the gradient of the scores. It
// recomputes each head's query-key dot products, `qk`, whose gradient is `dqk`.
#include "engine/backend/cuda/kernels/index_loss.cuh"
#include "engine/backend/cuda/kernels/tiles.cuh"

namespace {

// Multiplies a warp's 16 keys, as rows, by all the indexer heads of one query.
template <int HEADS, int DIM, typename Keys>
__device__ __forceinline__ void compute_dots(Accum (&qk)[HEADS / 16], const Tile<HEADS, DIM> &heads,
                                             Keys keys) {
#pragma unroll
    for (int k = 0; k < DIM / 16; k++) {
        const Fragment left = keys(k);
#pragma unroll
        for (int n = 0; n < HEADS / 16; n++)
            warp_mma(qk[n], left, load_b_nk(heads, 16 * n, 16 * k));
    }
}

// Returns the gradient of `qk`. `dscores` has one value per key, and `weights` one per head.
__device__ __forceinline__ Fragment dqk_of(Accum qk, const float *dscores, const float *weights) {
#pragma unroll
    for (int i = 0; i < 8; i++) {
        float &dot = qk.v[i / 4][i % 4];
        dot = dot > 0 ? dscores[accum_row(i % 4)] * weights[accum_col(i / 4, i)] : 0;
    }
    return accum_to_a(qk);
}

// ---- dK without a top-k selection. A thread block keeps a tile of keys and their gradients in
// registers, and streams in the queries that attend to those keys.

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
        Accum qk[HEADS / 16] = {};
        compute_dots(qk, stage.heads, [&](int k) { return keys[k]; });
#pragma unroll
        for (int k = 0; k < HEADS / 16; k++) {
            const Fragment dqk = dqk_of(qk[k], stage.dscores + own, stage.weights + 16 * k);
#pragma unroll
            for (int n = 0; n < DIM / 16; n++)
                warp_mma(sums[n], dqk, load_b_kn(stage.heads, 16 * k, 16 * n));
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

// ---- dQ and dweights on tensor cores, with one thread block per query. If there is a top-k
// selection, this kernel also computes dK.

// Returns the index of a (query, slot) pair, where the query is blockIdx.x within the chunk.
__device__ __forceinline__ int64_t pair_index(const IndexLossChunk &c, int slot) {
    return blockIdx.x * c.ws.scores.cols + slot;
}

constexpr int THREADS = 256, WARPS = THREADS / WARP, KEYS = 16 * WARPS;

template <int HEADS, int DIM> struct QueryShared {
    // Each 32 columns of `heads` are 16 pairs, and pair 4 i + j is stored at position 4 j + i. A
    // lane can then read 8 adjacent columns of a key, and write 8 adjacent columns of dK.
    Tile<HEADS, DIM> heads;
    Tile<KEYS, DIM> keys[2];
    Tile<KEYS, HEADS> dqk;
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

// Copies a tile of keys and their dscores to shared memory, with two threads per key.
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
                                         int first_slot, const Fragment (&dqk)[HEADS / 16],
                                         const Tile<HEADS, DIM> &heads) {
#pragma unroll 1
    for (int first = 0; first < c.args.dkeys.cols; first += 32) {
        Accum sums[2] = {};
#pragma unroll
        for (int i = 0; i < HEADS / 8; i++)
            warp_mma(sums[i % 2], dqk[i / 2], load_b_kn(heads, i / 2 * 16, first + i % 2 * 16));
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
    Accum qk[HEADS / 16] = {};
    uint4 upper = {}, lower = {};
    compute_dots(qk, s.heads, [&](int k) -> Fragment {
        if (k % 2)
            return {{upper.z, lower.z, upper.w, lower.w}};
        upper = *reinterpret_cast<const uint4 *>(own + 16 * k);
        lower = *reinterpret_cast<const uint4 *>(own + 16 * k + 8 * (DIM + VEC8));
        return {{upper.x, lower.x, upper.y, lower.y}};
    });
    Fragment dqk[HEADS / 16];
#pragma unroll
    for (int n = 0; n < HEADS / 16; n++) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &dweight = dweights[4 * n + i / 4 * 2 + i % 2];
            dweight = fmaf(dscores[accum_row(i % 4)], fmaxf(qk[n].v[i / 4][i % 4], 0), dweight);
        }
        dqk[n] = dqk_of(qk[n], dscores, s.weights + 16 * n);
        stmatrix(&s.dqk.at[row + lane_index() % 16][16 * n + lane_index() / 16 * 8], dqk[n].r);
    }
    if (c.ws.dk_method != DK_KEY_TILES)
        write_dk(c, attended, first_slot + row, dqk, s.heads);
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
                warp_mma(dqueries[m], load_a_km(s.dqk, k, 16 * m), keys);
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

// ---- The fallback for F32 and for large heads, with one thread block per query

__global__ void indexer_backward_fallback(const __grid_constant__ IndexLossChunk c) {
    const IndexerTopkArgs &a = c.args.index;
    const int64_t query = c.first_query + blockIdx.x, heads = a.weights.cols, width = a.keys.cols;
    const AttendedKeys attended = c.attended(blockIdx.x);
    const auto dqk = [&](int slot, int64_t head) -> float & {
        return row_of<float>(c.ws.dqk, pair_index(c, slot))[head];
    };
    for (int head = warp_index(); head < heads; head += (int)blockDim.x / WARP) {
        float dweight = 0;
        for (int slot = lane_index(); slot < attended.count; slot += WARP) {
            const float dot = fallback_dot(a.queries, query, head, a.keys, attended.key(slot)),
                        dscore = row_of<float>(c.ws.scores, blockIdx.x)[slot];
            dweight = fmaf(dscore, fmaxf(dot, 0), dweight);
            dqk(slot, head) = dot > 0 ? dscore * row_of<float>(a.weights, query)[head] : 0;
        }
        dweight = warp_sum(dweight);
        if (lane_index() == 0)
            row_of<float>(c.args.dweights, query)[head] = dweight;
    }
    __syncthreads();
    for (int64_t col = thread_index(); col < heads * width; col += blockDim.x) {
        float sum = 0;
#pragma unroll 1
        for (int slot = 0; slot < attended.count; slot++)
            sum = fmaf(dqk(slot, col / width), load(a.keys, attended.key(slot), col % width), sum);
        store(c.args.dqueries, query, col, sum);
    }
    for (int slot = thread_index(); slot < attended.count; slot += (int)blockDim.x) {
        for (int col = 0; col < width; col += VEC8) {
            Vec8 sum = {};
#pragma unroll 1
            for (int head = 0; head < heads; head++) {
#pragma unroll
                for (int i = 0; i < VEC8; i++) {
                    if (col + i < width)
                        sum.v[i] = fmaf(dqk(slot, head),
                                        load(a.queries, query, head * width + col + i), sum.v[i]);
                }
            }
            store_dk_partial(c.ws.dk_partials, pair_index(c, slot), col, sum);
        }
    }
}

template <int HEADS, int DIM> void backward_on_tensor_cores(const IndexLossChunk &c) {
    launch(indexer_backward_dq<HEADS, DIM>, {{c.queries}, THREADS, sizeof(QueryShared<HEADS, DIM>)},
           c);
    if (c.ws.dk_method != DK_KEY_TILES)
        return;
    const CausalMask &causal_mask = c.args.attention.causal_mask;
    const int64_t from = c.first_query / causal_mask_queries(&causal_mask) * causal_mask.seq_len,
                  to = causal_mask_token(&causal_mask, c.first_query + c.queries - 1) + 1;
    launch(indexer_backward_dk<HEADS, DIM>,
           {{ceil_div(to - from, TILE_KEYS)}, TILE_THREADS, sizeof(KeyTileShared<HEADS, DIM>)}, c,
           tensor_reshape(c.args.index.queries, c.args.dkeys.cols), (int)from);
}

} // namespace

void indexer_backward(const IndexLossChunk &c) {
    const int64_t heads = c.args.dweights.cols;
    if (c.ws.dk_method == DK_FALLBACK)
        launch(indexer_backward_fallback, {{c.queries}, threads_for(c)}, c);
    else if (heads <= 16 && c.args.dkeys.cols <= 32)
        backward_on_tensor_cores<16, 32>(c);
    else if (heads <= 32)
        backward_on_tensor_cores<32, MAX_INDEX_DIM>(c);
    else
        backward_on_tensor_cores<MAX_INDEX_HEADS, MAX_INDEX_DIM>(c);
    if (c.ws.dk_partials.rows)
        sum_dk_partials(c.args.dkeys,
                        {c.ws.dk_partials, c.args.attention.selection, c.args.attention.causal_mask,
                         c.first_query, c.queries, c.ws.scores.cols});
}
