// Which tiles a block visits, and which pairs in them attend.
//
// A block holds one tile of one head, of queries or of keys, and the tiles of the other kind pass
// by it. No tile crosses the end of a sequence, but held tiles are numbered through all of them.
#pragma once

#include "engine/backend/cuda/kernels/expanded/heads.cuh"
#include "engine/backend/cuda/kernels/tiles.cuh"

namespace expanded {

constexpr int THREADS = 256, TILE = EXPANDED_TILE;
constexpr int WORD = 32; // keys in a word of the mask

// A block is two teams. Each has one warp on each of the SM's four schedulers.
constexpr int TEAM = THREADS / 2;

__device__ __forceinline__ int team_index() {
    return thread_index() / TEAM;
}

__device__ __forceinline__ void team_barrier() {
    barrier(1 + team_index(), TEAM);
}

// A launch's blocks: one for each of some heads, and each held tile of a band.
struct Sweep {
    bool holds_keys;
    int query_tile;                // its rows
    int held_tiles, passing_tiles; // in a sequence
    int first_tile, tiles;
    int first_head, heads;
    int heads_together; // whose passing tiles fit in the L2 cache
    uint32_t *mask;     // [tiles, passing_tiles, TILE / WORD, query_tile], or NULL

    // `tile` counts from the band's first.
    __device__ __forceinline__ int64_t mask_offset(int tile, int passing, int word) const {
        return (((int64_t)tile * passing_tiles + passing) * (TILE / WORD) + word) * query_tile;
    }
};

// What a block holds.
struct Held {
    int head, sequence;
    int first;   // query or key
    int in_band; // its tile's number there
};

// Blocks start in the order of their numbers. Within each few heads the longest come first, which
// hold the last queries or the first keys.
__device__ __forceinline__ Held held_by_block(const Sweep &s) {
    const int section = s.heads_together * s.tiles, place = (int)blockIdx.x % section,
              first_head = (int)blockIdx.x / section * s.heads_together,
              heads = min(s.heads_together, s.heads - first_head), rank = place / heads;
    const int in_band = s.holds_keys ? rank : s.tiles - 1 - rank, tile = s.first_tile + in_band;
    return {s.first_head + first_head + place % heads, tile / s.held_tiles,
            tile % s.held_tiles * (s.holds_keys ? TILE : s.query_tile), in_band};
}

// Of passing tiles.
struct Span {
    int first, end;
};

__device__ __forceinline__ Span keys_seen(const Sequences &s, const Held &held, int queries) {
    return {s.first_key(held.sequence, held.first) / TILE,
            s.last_key(min(held.first + queries, s.queries) - 1) / TILE + 1};
}

// For the whole block. Documents start in order, so the tiles that reach back far enough are
// the first so many.
__device__ __forceinline__ Span queries_seeing(const Sequences &s, const Held &held) {
    const int query = s.queries_before(held.first);
    Span span = {query / TILE, query / TILE};
    for (int found = THREADS; found == THREADS; span.end += found) {
        const int tested = max(query, (span.end + thread_index()) * TILE);
        found = __syncthreads_count(tested < s.queries &&
                                    s.first_key(held.sequence, tested) < held.first + TILE);
    }
    return span;
}

__device__ __forceinline__ uint32_t bits_below(int count) {
    return count >= WORD ? ~0U : (1U << max(count, 0)) - 1;
}

// Where a warp's 32 x 32 logits lie: the first query and key of their tile, and their own in it.
struct Patch {
    int tile_query, tile_key, m, n;
};

__device__ __forceinline__ Patch patch_of(int tile_query, int tile_key) {
    return {tile_query, tile_key, warp_index() / 2 % 2 * 32, warp_index() % 2 * 32};
}

// A patch's mask, with a lane for each row. It is read before the logits are found, which hides
// the wait.
struct Mask {
    uint32_t word; // of the selection, or else the document's start

    __device__ __forceinline__ Mask(const Sequences &s, const Sweep &sweep, const Held &held,
                                    int passing, const Patch &at) {
        const int row = at.m + lane_index();
        if (sweep.mask)
            word = sweep.mask[sweep.mask_offset(held.in_band, passing, at.n / WORD) + row];
        else
            word =
                (uint32_t)
                    s.starts[s.query_row(held.sequence, min(at.tile_query + row, s.queries - 1))];
    }

    // Pairs that do not attend become -infinity.
    __device__ __forceinline__ void apply(Sums (&logits)[2][2], const Sequences &s,
                                          const Sweep &sweep, const Held &held,
                                          const Patch &at) const {
        const int key = at.tile_key + at.n, query = at.tile_query + at.m + lane_index();
        const uint32_t seen =
            sweep.mask ? word
                       : bits_below(query < s.queries ? s.last_key(query) + 1 - key : 0) &
                             ~bits_below((int)word - s.key_row(held.sequence, key));
        if (__all_sync(ALL_LANES, seen == ~0U))
            return;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint32_t bits = __shfl_sync(ALL_LANES, seen, sum_row(2 * r)) >> sum_col(0, 0);
#pragma unroll
            for (int j = 0; j < 8; j++) {
                if (!(bits >> (j / 2 * 8 + j % 2) & 1))
                    logits[r / 2][j / 4].v[j / 2 % 2][r % 2 * 2 + j % 2] = -INFINITY;
            }
        }
    }
};

// A thread for each OCTET places of the selection, from `first_row` on. They ascend, so those that
// share a word are marked together.
static __global__ void mark_selected(Tensor selection, Sequences s, Sweep sweep, int first_row,
                                     int end_row) {
    const int64_t vec8s = ceil_div(selection.cols, VEC8), row = first_row + grid_index() / vec8s;
    if (row >= end_row)
        return;
    const int sequence = (int)row / s.queries, query = (int)row % s.queries,
              query_tile = query / sweep.query_tile, first = (int)(grid_index() % vec8s) * VEC8,
              end = min(first + VEC8, (int)selection.cols);
    const int32_t *rows = row_of<int32_t>(selection, row);
    uint32_t bits = 0;
#pragma unroll 1
    for (int i = first; i < end && rows[i] >= 0; i++) {
        const int key = rows[i] - s.key_row(sequence, 0);
        bits |= 1U << key % WORD;
        if (i + 1 < end && rows[i + 1] >= 0 &&
            (rows[i + 1] - s.key_row(sequence, 0)) / WORD == key / WORD)
            continue;
        const int tile = sequence * sweep.held_tiles - sweep.first_tile +
                         (sweep.holds_keys ? key / TILE : query_tile);
        if (tile >= 0 && tile < sweep.tiles)
            atomicOr(sweep.mask +
                         sweep.mask_offset(tile, sweep.holds_keys ? query_tile : key / TILE,
                                           key % TILE / WORD) +
                         query % sweep.query_tile,
                     bits);
        bits = 0;
    }
}

inline void make_mask(const Problem &p, const Sweep &sweep) {
    const int64_t words =
        (int64_t)sweep.tiles * sweep.passing_tiles * sweep.query_tile * TILE / WORD;
    CUDA_CHECK(cudaMemsetAsync(sweep.mask, 0, (size_t)words * sizeof *sweep.mask, COMPUTE_STREAM));
    const int last_tile = sweep.first_tile + sweep.tiles - 1,
              first_row = sweep.first_tile / sweep.held_tiles * p.sequences.queries,
              end_row = (last_tile / sweep.held_tiles + 1) * p.sequences.queries;
    const int64_t threads = (end_row - first_row) * ceil_div(p.selection.cols, VEC8);
    launch(mark_selected, {{ceil_div(threads, THREADS)}, THREADS}, p.selection, p.sequences, sweep,
           first_row, end_row);
}

// Calls run() with a sweep of all heads over each band, once its mask is made. Only workspace
// limits a band, so queries without a selection are all in one.
template <typename Run>
void for_each_band(const Problem &p, bool holds_keys, int query_tile, uint32_t *mask, Run run) {
    constexpr int64_t CACHED_BYTES = 32 << 20;
    const Sequences &s = p.sequences;
    const int query_tiles = (int)ceil_div(s.queries, query_tile),
              key_tiles = (int)ceil_div(s.keys, TILE);
    const int64_t head_bytes =
        2 * (int64_t)(holds_keys ? s.queries : s.keys) * (p.x.own_queries.step + p.x.out.step);
    Sweep sweep = {.holds_keys = holds_keys,
                   .query_tile = query_tile,
                   .held_tiles = holds_keys ? key_tiles : query_tiles,
                   .passing_tiles = holds_keys ? query_tiles : key_tiles,
                   .heads = p.heads,
                   .heads_together = (int)min_i64(ceil_div(CACHED_BYTES, head_bytes), p.heads),
                   .mask = mask};
    const int all = s.count * sweep.held_tiles, band = holds_keys ? EXPANDED_BAND / TILE
                                                       : mask     ? EXPANDED_BAND / query_tile
                                                                  : all;
    for (; sweep.first_tile < all; sweep.first_tile += band) {
        sweep.tiles = (int)min_i64(band, all - sweep.first_tile);
        if (mask)
            make_mask(p, sweep);
        run(sweep);
    }
}

} // namespace expanded
