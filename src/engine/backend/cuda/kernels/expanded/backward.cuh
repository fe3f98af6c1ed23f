// The backward pass on tensor cores: one kernel holds queries and another keys, so each sum has one
// owner and a fixed order. Both find every pair's probability and its logit's gradient.
//
// For that the first team multiplies queries by keys, and the second dout by values: a warp's
// 32 x 32 pairs read a third less shared memory than 16 x 32 of both would. The second team also
// fetches the passing tiles, which puts its product beside the first's exponentials.
#pragma once

#include "engine/backend/cuda/kernels/expanded/matmuls.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"

namespace expanded {

// Queries and dout, or keys and values.
template <typename S> struct Side {
    Tile<TILE, S::KEY> first;
    Tile<TILE, S::VALUE> second;

    __device__ __forceinline__ void fetch_queries(const Problem &p, const Held &held, int query) {
        const Rows rows = query_rows(p.sequences, held, query);
        fetch_parts<S>(first, p.x.own_queries, p.x.shared_queries, rows);
        fetch_part<0, S::VALUE>(second, p.d.out, rows);
        cp_async_commit();
    }

    __device__ __forceinline__ void fetch_keys(const Problem &p, const Held &held, int key) {
        const Rows rows = key_rows(p.sequences, held, key);
        fetch_parts<S>(first, p.x.own_keys, p.x.shared_keys, rows);
        fetch_part<0, S::VALUE>(second, p.x.values, rows);
        cp_async_commit();
    }
};

template <typename S> struct BackwardTiles {
    Side<S> held; // and at the end, its gradients
    Side<S> passing[2];
    Tile<TILE, TILE> probabilities, dlogits; // [query, key]; `scale` is left to the end
};

// Of a lane's four rows: the logsumexp in the first team, and the mean in the second.
struct Statistics {
    float v[4];

    __device__ __forceinline__ Statistics(const Problem &p, const Held &held, const Patch &at) {
        const float *all = team_index() == 0 ? p.logsumexp : p.means;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const int query = min(at.tile_query + at.m + sum_row(2 * r), p.sequences.queries - 1);
            v[r] = all[p.statistic(held.sequence, query, held.head)];
        }
    }
};

// On return all may read the probabilities, but dlogits need a barrier with the second team.
// Until that team writes them, their place holds what rounding took from the probabilities.
template <typename S, int STEPS>
__device__ __forceinline__ void
weigh_pairs(BackwardTiles<S> &tiles, const Problem &p, const Sweep &sweep, const Held &held,
            int passing, const Patch &at, const Side<S> &queries, const Side<S> &keys,
            const Kept<STEPS> &kept, const Statistics &statistics) {
    Sums dots[2][2] = {};
    if (team_index() == 0) {
        const Mask mask(p.sequences, sweep, held, passing, at);
        add_dots(dots, kept, queries.first, at.m, keys.first, at.n);
        const float scale = p.scale * LOG2_OF_E;
        for_each_sum(dots,
                     [&](float &x, int r) { x = fmaf(x, scale, -LOG2_OF_E * statistics.v[r]); });
        mask.apply(dots, p.sequences, sweep, held, at);
        for_each_sum(dots, [](float &x, int) { x = fast_exp2(x); });
        store_blocks<2>(tiles.probabilities, at.m, at.n, dots);
#pragma unroll
        for (int b = 0; b < 4; b++) {
            Sums &block = dots[b / 2][b % 2];
            const Sums rounded = sums_from_left(left_from_sums(block));
#pragma unroll
            for (int i = 0; i < 8; i++)
                block.v[i / 4][i % 4] -= rounded.v[i / 4][i % 4];
        }
        store_blocks<2>(tiles.dlogits, at.m, at.n, dots);
    } else {
        add_dots(dots, kept, queries.second, at.m, keys.second, at.n);
        for_each_sum(dots, [&](float &x, int r) { x -= statistics.v[r]; });
    }
    __syncthreads();
    if (team_index() == 0)
        return;
#pragma unroll
    for (int b = 0; b < 4; b++) {
        const int m = at.m + b / 2 * 16, n = at.n + b % 2 * 16;
        const Sums rounded = sums_from_left(left_from_mk(tiles.probabilities, m, n)),
                   rest = sums_from_left(left_from_mk(tiles.dlogits, m, n));
#pragma unroll
        for (int i = 0; i < 8; i++)
            dots[b / 2][b % 2].v[i / 4][i % 4] *= rounded.v[i / 4][i % 4] + rest.v[i / 4][i % 4];
    }
    __syncwarp();
    store_blocks<2>(tiles.dlogits, at.m, at.n, dots);
}

template <typename S>
__global__ void __launch_bounds__(THREADS, 1)
    find_query_gradients(const __grid_constant__ Problem p, const __grid_constant__ Sweep sweep) {
    BackwardTiles<S> &tiles = shared<BackwardTiles<S>>();
    const Held held = held_by_block(sweep);
    const Span span = keys_seen(p.sequences, held, TILE);
    if (team_index() == 0)
        tiles.held.fetch_queries(p, held, held.first);
    else
        tiles.passing[span.first & 1].fetch_keys(p, held, span.first * TILE);
    Patch patch = patch_of(held.first, 0);
    const Statistics statistics(p, held, patch);
    cp_async_wait<0>();
    __syncthreads();

    Kept<S::KEY == 256 ? 6 : 8> kept;
    if (team_index() == 0)
        kept.load(tiles.held.first, patch.m);
    else
        kept.load(tiles.held.second, patch.m);
    const int out_row = team_index() * 32;
    Sums sums[2][S::KEY / 64] = {};
    for (int tile = span.first; tile < span.end; tile++) {
        cp_async_wait<0>();
        __syncthreads();
        if (team_index() == 1 && tile + 1 < span.end)
            tiles.passing[(tile + 1) & 1].fetch_keys(p, held, (tile + 1) * TILE);
        const Side<S> &keys = tiles.passing[tile & 1];
        patch.tile_key = tile * TILE;
        weigh_pairs(tiles, p, sweep, held, tile, patch, tiles.held, keys, kept, statistics);
        __syncthreads();
        add_weighted<false>(sums, tiles.dlogits, out_row, keys.first);
    }

    for_each_sum(sums, [&](float &x, int) { x *= p.scale; });
    store_blocks<S::KEY / 64>(tiles.held.first, out_row, first_col<S::KEY>(), sums);
    __syncthreads();
    const Rows rows = query_rows(p.sequences, held, held.first);
    if (team_index() == 0)
        store_part(p.d.own_queries, rows, tiles.held.first);
    else
        store_part(p.d.shared_queries, rows, tiles.held.first, S::OWN);
}

// In ExpandedWorkspace's shared_parts. `head` and `key` count from the sweep's first.
__device__ __forceinline__ int64_t shared_part_offset(const Sweep &sweep, int head, int key) {
    return ((int64_t)head * sweep.tiles * TILE + key) * EXPANDED_WIDEST_SHARED;
}

// Those of the warp's columns that are the shared keys' stay in FP32.
template <typename S>
__device__ __forceinline__ void store_shared_part(float *part, const Sums (&sums)[4][S::KEY / 64]) {
#pragma unroll
    for (int j = 0; j < S::KEY / 64; j++) {
        const int col = first_col<S::KEY>() + j * 16 - S::OWN;
        if (col < 0)
            continue;
        float2 *first = reinterpret_cast<float2 *>(part + sum_row(0) * EXPANDED_WIDEST_SHARED +
                                                   col + sum_col(0, 0));
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int r = i / 2, half = i % 2;
            const float *pair = &sums[r / 2][j].v[half][r % 2 * 2];
            first[(r * 8 * EXPANDED_WIDEST_SHARED + half * 8) / 2] = make_float2(pair[0], pair[1]);
        }
    }
}

// The first team sums the values' gradients, and the second the keys'. Every block starts from its
// last queries, so that blocks which run together read the same tiles together.
template <typename S>
__global__ void __launch_bounds__(THREADS, 1)
    find_key_gradients(const __grid_constant__ Problem p, const __grid_constant__ Sweep sweep,
                       float *shared_parts) {
    BackwardTiles<S> &tiles = shared<BackwardTiles<S>>();
    const Held held = held_by_block(sweep);
    if (team_index() == 0)
        tiles.held.fetch_keys(p, held, held.first);
    const Span span = queries_seeing(p.sequences, held);
    if (team_index() == 1 && span.first < span.end)
        tiles.passing[(span.end - 1) & 1].fetch_queries(p, held, (span.end - 1) * TILE);

    Sums sums[4][S::KEY / 64] = {};
    for (int tile = span.end - 1; tile >= span.first; tile--) {
        cp_async_wait<0>();
        __syncthreads();
        if (team_index() == 1 && tile > span.first)
            tiles.passing[(tile - 1) & 1].fetch_queries(p, held, (tile - 1) * TILE);
        const Side<S> &queries = tiles.passing[tile & 1];
        const Patch patch = patch_of(tile * TILE, held.first);
        weigh_pairs(tiles, p, sweep, held, tile, patch, queries, tiles.held, Kept<0>(),
                    Statistics(p, held, patch));
        if (team_index() == 0) {
            add_weighted<true>(sums, tiles.probabilities, 0, queries.second);
        } else {
            team_barrier();
            add_weighted<true>(sums, tiles.dlogits, 0, queries.first);
        }
    }

    cp_async_wait<0>(); // if no query sees them, the keys may still be on their way
    __syncthreads();
    if (team_index() == 0) {
        store_blocks<S::VALUE / 64>(tiles.held.second, 0, first_col<S::VALUE>(), sums);
    } else {
        for_each_sum(sums, [&](float &x, int) { x *= p.scale; });
        store_blocks<S::KEY / 64>(tiles.held.first, 0, first_col<S::KEY>(), sums);
        store_shared_part<S>(shared_parts + shared_part_offset(sweep, held.head - sweep.first_head,
                                                               held.in_band * TILE),
                             sums);
    }
    __syncthreads();
    const Rows rows = key_rows(p.sequences, held, held.first);
    if (team_index() == 0)
        store_part(p.d.own_keys, rows, tiles.held.first);
    else
        store_part(p.d.values, rows, tiles.held.second);
}

// A thread for each of the band's keys and each shared column. The heads are added in their order.
static __global__ void add_shared_parts(Tensor out, Sequences s, Sweep sweep, const float *parts) {
    const int index = (int)grid_index(), in_band = index / (int)out.cols,
              col = index % (int)out.cols, tile = sweep.first_tile + in_band / TILE,
              key = tile % sweep.held_tiles * TILE + in_band % TILE;
    if (in_band >= sweep.tiles * TILE || key >= s.keys)
        return;
    float *to = row_of<float>(out, s.key_row(tile / sweep.held_tiles, key)) + col;
    float sum = sweep.first_head ? *to : 0;
#pragma unroll 4
    for (int head = 0; head < sweep.heads; head++)
        sum += parts[shared_part_offset(sweep, head, in_band) + col];
    *to = sum;
}

template <typename S> void go_back_in_tiles(const Problem &p, const ExpandedWorkspace &room) {
    const auto blocks = [](const Sweep &sweep) {
        return Launch{{(int64_t)sweep.tiles * sweep.heads}, THREADS, sizeof(BackwardTiles<S>)};
    };
    for_each_band(p, false, TILE, room.mask, [&](const Sweep &sweep) {
        launch(find_query_gradients<S>, blocks(sweep), p, sweep);
    });
    const Tensor dshared = p.d.shared_keys.first;
    for_each_band(p, true, TILE, room.mask, [&](Sweep sweep) {
        for (; sweep.first_head < p.heads; sweep.first_head += sweep.heads) {
            sweep.heads = (int)min_i64(EXPANDED_HEADS_AT_ONCE, p.heads - sweep.first_head);
            launch(find_key_gradients<S>, blocks(sweep), p, sweep, room.shared_parts);
            launch(add_shared_parts,
                   {{ceil_div(sweep.tiles * TILE * dshared.cols, THREADS)}, THREADS}, dshared,
                   p.sequences, sweep, room.shared_parts);
        }
    });
}

} // namespace expanded
