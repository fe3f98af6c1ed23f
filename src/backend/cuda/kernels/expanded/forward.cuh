// The forward pass on tensor cores. A block holds 128 queries, and each tile of keys takes two
// phases, in which the other phase's tile is on its way:
//
// 1. A warp finds the logits of 16 queries, and their softmax so far, with no help from another.
// 2. A warp adds the values to 64 queries' sums, in a quarter of the columns. Passing the weights
//    through shared memory for this halves what the phase reads from there.
#pragma once

#include <float.h>

#include "backend/cuda/kernels/expanded/products.cuh"
#include "backend/cuda/kernels/sums.cuh"

namespace expanded {

constexpr int QUERIES = EXPANDED_FORWARD_TILE;

template <typename S> struct ForwardTiles {
    Tile<QUERIES, S::KEY> queries; // and at the end, the result
    Tile<TILE, S::KEY> keys;
    Tile<TILE, S::VALUE> values;
    Tile<QUERIES, TILE> weights;
    float factors[QUERIES]; // by which the sums so far are to be multiplied
};

// Of a lane's two rows, in base 2. Four lanes share a row, and each has its own part of the sum.
struct Softmax {
    float most[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {};

    // Turns logits into weights.
    __device__ __forceinline__ void add(Sums (&logits)[1][TILE / 16], float *factors) {
        float next[2] = {most[0], most[1]};
        for_each_sum(logits, [&](float &x, int r) { next[r] = fmaxf(next[r], x); });
#pragma unroll
        for (int r = 0; r < 2; r++) {
            next[r] = warp_max<4>(next[r]);
            const float factor = fast_exp2(most[r] - next[r]);
            if (lane_index() % 4 == 0)
                factors[sum_row(2 * r)] = factor;
            sums[r] *= factor;
            most[r] = next[r];
        }
        for_each_sum(logits, [&](float &x, int r) {
            x = fast_exp2(x - most[r]);
            sums[r] += x;
        });
    }

    __device__ __forceinline__ void finish(const Problem &p, const Held &held, int first_query,
                                           float *factors) const {
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float sum = warp_sum<4>(sums[r]);
            const int query = first_query + sum_row(2 * r);
            if (lane_index() % 4 != 0)
                continue;
            factors[sum_row(2 * r)] = __fdividef(1, fmaxf(sum, 1)); // a query's is at least 1
            if (query >= p.sequences.queries)
                continue;
            const int64_t at = p.statistic(held.sequence, query, held.head);
            p.logsumexp[at] = fmaf(most[r], LN_2, logf(sum));
            if (p.largest)
                p.largest[at] = most[r] * LN_2;
        }
    }
};

template <int M, int N>
__device__ __forceinline__ void scale_rows(Sums (&sums)[M][N], const float *factors) {
    float own[2 * M];
#pragma unroll
    for (int r = 0; r < 2 * M; r++)
        own[r] = factors[sum_row(2 * r)];
    for_each_sum(sums, [&](float &x, int r) { x *= own[r]; });
}

template <typename S>
__global__ void __launch_bounds__(THREADS, 1)
    attend(const __grid_constant__ Problem p, const __grid_constant__ Sweep sweep) {
    ForwardTiles<S> &tiles = shared<ForwardTiles<S>>();
    const Sequences &s = p.sequences;
    const Held held = held_by_block(sweep);
    fetch_parts<S>(tiles.queries, p.x.own_queries, p.x.shared_queries,
                   query_rows(s, held, held.first));
    cp_async_commit();
    const Span span = keys_seen(s, held, QUERIES);
    fetch_parts<S>(tiles.keys, p.x.own_keys, p.x.shared_keys, key_rows(s, held, span.first * TILE));
    cp_async_commit();
    cp_async_wait<1>();
    __syncthreads();

    const int logit_row = warp_index() * 16, out_row = warp_index() / 4 * 64;
    const float scale = p.scale * LOG2_E;
    Kept<1, S::VALUE <= 128 ? S::KEY / 16 : 4> kept;
    kept.load(tiles.queries, logit_row);
    Softmax softmax;
    Sums out[4][S::VALUE / 64] = {};
    for (int tile = span.first; tile < span.end; tile++) {
        cp_async_wait<0>();
        __syncthreads();
        fetch_part<0, S::VALUE>(tiles.values, p.x.values, key_rows(s, held, tile * TILE));
        cp_async_commit();

        const Patch patch = {held.first, tile * TILE, logit_row, 0};
        Mask<1, TILE / 16> mask(s, sweep, held, tile, patch);
        Sums logits[1][TILE / 16] = {};
        add_dots(logits, kept, tiles.queries, logit_row, tiles.keys, 0);
        for_each_sum(logits, [&](float &x, int) { x *= scale; });
        mask.apply(logits, s, sweep, held, patch);
        softmax.add(logits, tiles.factors + logit_row);
        store_blocks<TILE / 16>(tiles.weights, logit_row, 0, logits);

        cp_async_wait<0>();
        __syncthreads();
        if (tile + 1 < span.end)
            fetch_parts<S>(tiles.keys, p.x.own_keys, p.x.shared_keys,
                           key_rows(s, held, (tile + 1) * TILE));
        cp_async_commit();
        scale_rows(out, tiles.factors + out_row);
        add_weighted<false>(out, tiles.weights, out_row, tiles.values);
    }

    __syncthreads();
    softmax.finish(p, held, held.first + logit_row, tiles.factors + logit_row);
    __syncthreads();
    scale_rows(out, tiles.factors + out_row);
    store_blocks<S::VALUE / 64>(tiles.queries, out_row, first_col<S::VALUE>(), out);
    __syncthreads();
    store_part<0, S::VALUE>(p.x.out, query_rows(s, held, held.first), tiles.queries);
}

template <typename S> void attend_in_tiles(const Problem &p, const ExpandedRoom &room) {
    for_each_band(p, false, QUERIES, room.mask, [&](const Sweep &sweep) {
        launch(attend<S>, {{(int64_t)sweep.tiles * sweep.heads}, THREADS, sizeof(ForwardTiles<S>)},
               p, sweep);
    });
}

} // namespace expanded
