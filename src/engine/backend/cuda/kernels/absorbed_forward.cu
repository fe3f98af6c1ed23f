// Attention in the latent space, with a running softmax over tiles of gathered keys.
//
// Shared memory's bandwidth bounds it, so warps take the largest patches that they can. Four score
// 32 heads by 32 keys each, while the other four start to gather the next tile. Then all eight mix
// the values, each for all the heads and 64 columns.
#include "engine/backend/cuda/kernels/absorbed.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, SCORERS = 128, KEYS = 64;
constexpr int COL_BLOCKS = ABSORBED_RANK / 16 / WARPS;
constexpr float LN_OF_2 = 0.693147181F;

// Once a tile is scored, its columns past the values hold the probabilities, a head in each row.
using KeyTile = Tile<KEYS, ABSORBED_WIDTH>;
static_assert(ABSORBED_RANK + KEYS <= ABSORBED_WIDTH && HEAD_GROUP <= KEYS);

struct Shared {
    HeadTile heads; // the queries, and in the end the result
    KeyTile keys[2];
    float largest[2][HEAD_GROUP], sums[2][HEAD_GROUP]; // by half of the keys
    float factors[HEAD_GROUP];                         // for what has been mixed so far

    // For each of a scorer's four heads: the largest logit so far, over ln 2, and the sum over
    // this thread's keys. Registers have no room for them.
    float2 running[4][SCORERS];
};

// How much of the tiles is in use. Where it is all, the compiler knows and drops every test.
struct Extent {
    int heads, width, rank;
};

__device__ __forceinline__ bool has_head(Extent e, int head) {
    return e.heads == HEAD_GROUP || head < e.heads;
}

__device__ __forceinline__ bool has_col(Extent e, int col) {
    return e.rank == ABSORBED_RANK || col < e.rank;
}

__device__ __forceinline__ int scorer_head(int block) {
    return warp_index() / 2 * 32 + block * 16;
}

__device__ __forceinline__ int scorer_key(int block) {
    return warp_index() % 2 * 32 + block * 16;
}

__device__ __forceinline__ int mixer_col(int block) {
    return (block * WARPS + warp_index()) * 16;
}

__device__ __forceinline__ void find_dots(Sums (&dots)[2][2], const HeadTile &queries,
                                          const KeyTile &tile, Extent e) {
#pragma unroll 12
    for (int k = 0; k < e.width; k += 16) {
        const Fragment keys[2] = {right_from_nk(tile, scorer_key(0), k),
                                  right_from_nk(tile, scorer_key(1), k)};
#pragma unroll
        for (int m = 0; m < 2; m++) {
            if (!has_head(e, scorer_head(m)))
                continue;
            const Fragment heads = left_from_mk(queries, scorer_head(m), k);
            multiply_add(dots[m][0], heads, keys[0]);
            multiply_add(dots[m][1], heads, keys[1]);
        }
    }
}

// Element i of the eight that a thread has of head r.
__device__ __forceinline__ float &element(Sums (&patches)[2], int r, int i) {
    return patches[i / 4].v[i / 2 % 2][2 * r + i % 2];
}

// Turns dots into logits, and notes each head's largest for the warp that has the other keys.
__device__ __forceinline__ void find_logits(Sums (&dots)[2], Shared &s, int m, float scale,
                                            int keys_left) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        float largest = -INFINITY;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &x = element(dots, r, i);
            x = scorer_key(i / 4) + sum_col(i / 2 % 2, i) < keys_left ? x * scale : -INFINITY;
            largest = fmaxf(largest, x);
        }
        largest = warp_max<4>(largest);
        if (lane_index() % 4 == 0)
            s.largest[warp_index() % 2][scorer_head(m) + sum_row(2 * r)] = largest;
    }
}

__device__ __forceinline__ void find_probabilities(Sums (&logits)[2], Shared &s, int m) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const int head = scorer_head(m) + sum_row(2 * r);
        float2 &running = s.running[2 * m + r][thread_index()];
        const float before = running.x,
                    largest = fmaxf(before, fmaxf(s.largest[0][head], s.largest[1][head])),
                    factor = fast_exp2(before - largest);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float &x = element(logits, r, i);
            x = fast_exp2(x - largest);
            sum += x;
        }
        running = make_float2(largest, fmaf(running.y, factor, sum));
        if (warp_index() % 2 == 0 && lane_index() % 4 == 0)
            s.factors[head] = factor;
    }
}

__device__ __forceinline__ void score(Shared &s, KeyTile &tile, Extent e, float scale,
                                      int keys_left) {
    Sums dots[2][2] = {};
    if (has_head(e, scorer_head(0)))
        find_dots(dots, s.heads, tile, e);
#pragma unroll
    for (int m = 0; m < 2; m++) {
        if (has_head(e, scorer_head(m)))
            find_logits(dots[m], s, m, scale, keys_left);
    }
    barrier(1, SCORERS);
#pragma unroll
    for (int m = 0; m < 2; m++) {
        if (!has_head(e, scorer_head(m)))
            continue;
        find_probabilities(dots[m], s, m);
        store_sums(tile, scorer_head(m), ABSORBED_RANK + scorer_key(0), dots[m][0]);
        store_sums(tile, scorer_head(m), ABSORBED_RANK + scorer_key(1), dots[m][1]);
    }
}

using Mixed = Sums[HEAD_BLOCKS][COL_BLOCKS];

__device__ __forceinline__ void scale_heads(Mixed &mixed, const float *factors, Extent e) {
#pragma unroll
    for (int m = 0; m < HEAD_BLOCKS; m++) {
        if (m * 16 >= e.heads || !has_col(e, mixer_col(0)))
            continue;
        const float factor[2] = {factors[m * 16 + sum_row(0)], factors[m * 16 + sum_row(2)]};
#pragma unroll
        for (int i = 0; i < COL_BLOCKS * 8; i++)
            mixed[m][i / 8].v[i / 4 % 2][i % 4] *= factor[i / 2 % 2];
    }
}

__device__ __forceinline__ void mix(Mixed &mixed, const KeyTile &tile, Extent e) {
#pragma unroll
    for (int k = 0; k < KEYS; k += 16)
        multiply_patches(
            mixed, e.heads, [&](int m) { return left_from_mk(tile, m, ABSORBED_RANK + k); },
            [&](int n) { return has_col(e, mixer_col(n)); },
            [&](int n) { return right_from_kn(tile, k, mixer_col(n)); });
}

// Leaves each head's largest logit, and its sum in two halves, for all threads.
__device__ __forceinline__ void share_totals(Shared &s) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int head = scorer_head(i / 2) + sum_row(i % 2 * 2);
        const float2 running = s.running[i][thread_index()];
        const float sum = warp_sum<4>(running.y);
        if (lane_index() % 4 == 0) {
            s.largest[warp_index() % 2][head] = running.x;
            s.sums[warp_index() % 2][head] = sum;
        }
    }
}

// Returns what normalises the head's result.
__device__ __forceinline__ float store_totals(const AttentionArgs &a, int64_t row, float largest,
                                              float sum) {
    row_of<float>(a.logsumexp, 0)[row] = fmaf(largest, LN_OF_2, logf(sum));
    if (tensor_present(a.largest))
        row_of<float>(a.largest, 0)[row] = largest * LN_OF_2;
    return sum == 0 ? 0 : __fdividef(1, sum);
}

__device__ __forceinline__ void store_whole(const AttentionArgs &a, Shared &s, Mixed &mixed,
                                            const HeadGroup &heads, Extent e) {
    const int h = thread_index();
    if (h < HEAD_GROUP)
        s.factors[h] = h < heads.count ? store_totals(a, heads.first_row + h, s.largest[0][h],
                                                      s.sums[0][h] + s.sums[1][h])
                                       : 0;
    __syncthreads();
    scale_heads(mixed, s.factors, e);
#pragma unroll
    for (int i = 0; i < HEAD_BLOCKS * COL_BLOCKS; i++) {
        const int m = i / COL_BLOCKS, n = i % COL_BLOCKS;
        if (m * 16 < e.heads && mixer_col(n) < e.rank)
            store_sums(s.heads, m * 16, mixer_col(n), mixed[m][n]);
    }
    __syncthreads();
    store_heads(a.out, s.heads, heads);
}

__device__ __forceinline__ void store_part(const KeyParts &parts, int64_t first_row,
                                           const Shared &s, const Mixed &mixed, Extent e) {
    const int h = thread_index(), stride = (e.rank + 15) / 16 * 16;
    if (h < e.heads)
        reinterpret_cast<float2 *>(parts.totals)[first_row + h] =
            make_float2(s.largest[0][h], s.sums[0][h] + s.sums[1][h]);
#pragma unroll
    for (int i = 0; i < HEAD_BLOCKS * COL_BLOCKS * 4; i++) {
        const int m = i / 4 / COL_BLOCKS, n = i / 4 % COL_BLOCKS, half = i / 2 % 2, j = i % 2 * 2,
                  head = m * 16 + sum_row(j);
        if (head < e.heads && mixer_col(n) < e.rank)
            *reinterpret_cast<float2 *>(parts.mixed + (first_row + head) * stride + mixer_col(n) +
                                        sum_col(half, 0)) =
                make_float2(mixed[m][n].v[half][j], mixed[m][n].v[half][j + 1]);
    }
}

// A block for each group of heads of each query, the last and longest first; and for each part.
template <bool FULL>
__global__ void __launch_bounds__(THREADS)
    attend(const __grid_constant__ AttentionArgs a, const KeyParts parts, unsigned groups) {
    Shared &s = shared<Shared>();
    const int64_t query = a.logsumexp.rows - 1 - blockIdx.x / groups;
    const HeadGroup heads = head_group(a, query, (int)(blockIdx.x % groups));
    const Extent e = FULL ? Extent{HEAD_GROUP, ABSORBED_WIDTH, ABSORBED_RANK}
                          : Extent{heads.count, (int)a.keys.cols, (int)a.out.cols};
    fetch_heads(s.heads, a.queries, heads);
    const Attended attended = attended_by(a.selection, a.causal_mask, query);
    const int part_slots = ((attended.count - 1) / (KEYS * parts.count) + 1) * KEYS,
              first = (int)blockIdx.y * part_slots, end = min(first + part_slots, attended.count);
    const bool scores = thread_index() < SCORERS;

    KeyStream<THREADS - SCORERS, KEYS> stream = {};
    if (!scores && first < end) {
        stream.seek(attended, first);
        stream.fetch(s.keys[0], a.keys, attended);
    }
    cp_async_commit();
    cp_async_wait<0>();
    for (int i = 0; i < 4 && scores; i++)
        s.running[i][thread_index()] = make_float2(-INFINITY, 0);
    Mixed mixed = {};
    for (int slot = first, stage = 0; slot < end; slot += KEYS, stage ^= 1) {
        __syncthreads();
        if (scores)
            score(s, s.keys[stage], e, a.scale * LOG2_OF_E, end - slot);
        else if (slot + KEYS < end)
            stream.fetch(s.keys[stage ^ 1], a.keys, attended);
        cp_async_commit();
        __syncthreads();
        scale_heads(mixed, s.factors, e);
        mix(mixed, s.keys[stage], e);
        cp_async_wait<0>();
    }
    if (scores)
        share_totals(s);
    __syncthreads();
    if (parts.count == 1)
        store_whole(a, s, mixed, heads, e);
    else
        store_part(parts, blockIdx.y * a.out.rows + heads.first_row, s, mixed, e);
}

// A thread for each element of the result.
__global__ void join_parts(const __grid_constant__ AttentionArgs a, const KeyParts parts) {
    const int64_t row = blockIdx.x, stride = round_up(a.out.cols, 16);
    if (thread_index() >= a.out.cols)
        return;
    const float2 *totals = reinterpret_cast<const float2 *>(parts.totals) + row;
    float largest = -INFINITY, sum = 0, mixed = 0;
    for (int p = 0; p < parts.count; p++)
        largest = fmaxf(largest, totals[p * a.out.rows].x);
    for (int p = 0; p < parts.count; p++) {
        const float2 total = totals[p * a.out.rows];
        const float factor = total.y == 0 ? 0 : fast_exp2(total.x - largest);
        sum = fmaf(total.y, factor, sum);
        mixed = fmaf(parts.mixed[(p * a.out.rows + row) * stride + thread_index()], factor, mixed);
    }
    if (thread_index() == 0)
        store_totals(a, row, largest, sum);
    store(a.out, row, thread_index(), sum == 0 ? 0 : __fdividef(mixed, sum));
}

} // namespace

void cuda_attention(const Backend *, const AttentionArgs *args, Workspace *workspace) {
    const AttentionArgs a = by_head(*args);
    if (!absorbed_on_tensor_cores(args)) {
        attend_plainly(a, take_plain_chunk(args, false, workspace));
        return;
    }
    const KeyParts parts = take_key_parts(args, workspace);
    const int64_t heads = a.logsumexp.cols, groups = ceil_div(heads, HEAD_GROUP);
    const bool full =
        heads % HEAD_GROUP == 0 && a.keys.cols == ABSORBED_WIDTH && a.out.cols == ABSORBED_RANK;
    launch(full ? attend<true> : attend<false>,
           {{a.logsumexp.rows * groups, parts.count}, THREADS, sizeof(Shared)}, a, parts,
           (unsigned)groups);
    if (parts.count > 1)
        launch(join_parts, {{a.out.rows}, (int)round_up(a.out.cols, WARP)}, a, parts);
}
