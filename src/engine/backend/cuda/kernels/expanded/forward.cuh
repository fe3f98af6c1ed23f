// The forward pass on tensor cores. Each team holds 64 queries, and takes two turns at a tile of
// keys:
//
// 1. A warp finds 32 x 32 logits, and each row's largest.
// 2. It turns them into weights, and then adds the values to all 64 queries' sums, in a quarter of
//    the columns. Passing the weights through shared memory halves what that reads from there.
//
// The second team is a turn behind the first, so one's softmax runs during the other's product.
// The first fetches keys for both, and the second values.
#pragma once

#include <float.h>

#include "engine/backend/cuda/kernels/expanded/matmuls.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace expanded {

constexpr int QUERIES = EXPANDED_FORWARD_TILE;

// For each query. Two warps share its logits.
struct RowNotes {
    float halves[2][QUERIES]; // each warp's largest, and at the end its sum
    float factors[QUERIES];   // for the sums so far
};

template <typename S> struct ForwardTiles {
    Tile<TILE, S::KEY> queries[2]; // each team's, and at the end its result
    Tile<TILE, TILE> weights[2];   // each team's
    Tile<TILE, S::KEY> keys[2];
    Tile<TILE, S::VALUE> values[2];
    RowNotes notes;
};

// Of a lane's four rows, in base 2. Each lane has its own part of a row's sum.
struct Softmax {
    float most[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}, sums[4] = {};

    static __device__ __forceinline__ int row(int r) {
        return warp_index() / 2 * 32 + sum_row(2 * r);
    }

    __device__ __forceinline__ void note_largest(Sums (&logits)[2][2], RowNotes &notes) const {
        float next[4] = {most[0], most[1], most[2], most[3]};
        for_each_sum(logits, [&](float &x, int r) { next[r] = fmaxf(next[r], x); });
#pragma unroll
        for (int r = 0; r < 4; r++) {
            next[r] = warp_max<4>(next[r]);
            if (lane_index() % 4 == 0)
                notes.halves[warp_index() % 2][row(r)] = next[r];
        }
    }

    __device__ __forceinline__ void make_weights(Sums (&logits)[2][2], RowNotes &notes) {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const float next = fmaxf(notes.halves[0][row(r)], notes.halves[1][row(r)]),
                        factor = fast_exp2(most[r] - next);
            if (leads_row())
                notes.factors[row(r)] = factor;
            sums[r] *= factor;
            most[r] = next;
        }
        for_each_sum(logits, [&](float &x, int r) {
            x = fast_exp2(x - most[r]);
            sums[r] += x;
        });
    }

    // For the whole block. It leaves the factors that finish the result.
    __device__ __forceinline__ void finish(const Problem &p, const Held &held,
                                           RowNotes &notes) const {
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const float sum = warp_sum<4>(sums[r]);
            if (lane_index() % 4 == 0)
                notes.halves[warp_index() % 2][row(r)] = sum;
            if (leads_row())
                notes.factors[row(r)] = most[r];
        }
        __syncthreads();
        const int r = thread_index();
        if (r < QUERIES && held.first + r < p.sequences.queries) {
            const float sum = notes.halves[0][r] + notes.halves[1][r], largest = notes.factors[r];
            const int64_t at = p.statistic(held.sequence, held.first + r, held.head);
            p.logsumexp[at] = fmaf(largest, LN_2, logf(sum));
            if (p.largest)
                p.largest[at] = largest * LN_2;
            notes.factors[r] = __fdividef(1, sum);
        }
        __syncthreads();
    }

    static __device__ __forceinline__ bool leads_row() {
        return warp_index() % 2 == 0 && lane_index() % 4 == 0;
    }
};

template <int N>
__device__ __forceinline__ void scale_rows(Sums (&sums)[4][N], const RowNotes &notes) {
    float factors[8];
#pragma unroll
    for (int r = 0; r < 8; r++)
        factors[r] = notes.factors[team_index() * TILE + sum_row(2 * r)];
    for_each_sum(sums, [&](float &x, int r) { x *= factors[r]; });
}

template <typename S>
__device__ __forceinline__ void fetch_passing(ForwardTiles<S> &tiles, const Problem &p,
                                              const Held &held, int tile) {
    const Rows rows = key_rows(p.sequences, held, tile * TILE);
    if (team_index() == 0)
        fetch_parts<S>(tiles.keys[tile & 1], p.x.own_keys, p.x.shared_keys, rows);
    else
        fetch_part<0, S::VALUE>(tiles.values[tile & 1], p.x.values, rows);
    cp_async_commit();
}

// The teams reach it from different places, which __syncthreads() does not allow.
__device__ __forceinline__ void end_turn() {
    barrier(3, THREADS);
}

template <typename S>
__global__ void __launch_bounds__(THREADS, 1)
    attend(const __grid_constant__ Problem p, const __grid_constant__ Sweep sweep) {
    ForwardTiles<S> &tiles = shared<ForwardTiles<S>>();
    const Sequences &s = p.sequences;
    const Held held = held_by_block(sweep);
    const int team = team_index();
    Tile<TILE, S::KEY> &queries = tiles.queries[team];
    fetch_parts<S>(queries, p.x.own_queries, p.x.shared_queries,
                   query_rows(s, held, held.first + team * TILE));
    cp_async_commit();
    const Span span = keys_seen(s, held, QUERIES);
    fetch_passing(tiles, p, held, span.first);
    cp_async_wait<1>();
    team_barrier();

    Patch patch = patch_of(held.first, 0);
    const int m = patch.m;
    patch.m += team * TILE;
    Kept<S::VALUE <= 128 ? 6 : 0> kept;
    kept.load(queries, m);
    Softmax softmax;
    Sums out[4][S::VALUE / 64] = {};
    // A vote shows the compiler that a warp does not diverge here. Without it, registers spill.
    if (__any_sync(ALL_LANES, team == 1))
        end_turn();
    for (int tile = span.first; tile < span.end; tile++) {
        cp_async_wait<0>();
        end_turn();
        if (tile + 1 < span.end)
            fetch_passing(tiles, p, held, tile + 1);
        patch.tile_key = tile * TILE;
        const Mask mask(s, sweep, held, tile, patch);
        Sums logits[2][2] = {};
        add_dots(logits, kept, queries, m, tiles.keys[tile & 1], patch.n);
        const float scale = p.scale * LOG2_OF_E;
        for_each_sum(logits, [&](float &x, int) { x *= scale; });
        mask.apply(logits, s, sweep, held, patch);
        softmax.note_largest(logits, tiles.notes);

        end_turn();
        softmax.make_weights(logits, tiles.notes);
        store_blocks<2>(tiles.weights[team], m, patch.n, logits);
        team_barrier();
        scale_rows(out, tiles.notes);
        add_weighted<false>(out, tiles.weights[team], 0, tiles.values[tile & 1]);
    }
    if (__any_sync(ALL_LANES, team == 0))
        end_turn();

    team_barrier();
    softmax.finish(p, held, tiles.notes);
    scale_rows(out, tiles.notes);
    store_blocks<S::VALUE / 64>(queries, 0, first_col<S::VALUE>(), out);
    team_barrier();
    store_part(p.x.out, query_rows(s, held, held.first + team * TILE), queries);
}

template <typename S> void attend_in_tiles(const Problem &p, const ExpandedWorkspace &room) {
    for_each_band(p, false, QUERIES, room.mask, [&](const Sweep &sweep) {
        launch(attend<S>, {{(int64_t)sweep.tiles * sweep.heads}, THREADS, sizeof(ForwardTiles<S>)},
               p, sweep);
    });
}

} // namespace expanded
