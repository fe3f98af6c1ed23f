// The tile schedule and the attention mask of the flash attention kernels.
//
// A thread block keeps one head's query tile in shared memory (the resident tile) and loops over
// key tiles (the streamed tiles). In the kernel for dK and dV, the keys are resident and the
// queries are streamed. No tile crosses a sequence boundary, but resident tiles are numbered across
// sequences. A chunk is the range of resident tiles in one launch.
#pragma once

#include "engine/backend/cuda/kernels/flash/params.cuh"
#include "engine/backend/cuda/kernels/tiles.cuh"

namespace flash {

constexpr int THREADS = 256, TILE = FLASH_TILE;
constexpr int WORD = 32; // keys per word of the mask

// A thread block has two warpgroups. Each has one warp on each of the SM's four schedulers.
constexpr int WARPGROUP = THREADS / 2;

__device__ __forceinline__ int warpgroup_index() {
    return thread_index() / WARPGROUP;
}

__device__ __forceinline__ void warpgroup_barrier() {
    barrier(1 + warpgroup_index(), WARPGROUP);
}

// The grid of one launch, with one thread block per (head, resident tile) pair. Its heads
// are KV heads if the keys are resident, and otherwise query heads.
struct TileSchedule {
    bool keys_resident;
    int query_tile;                     // queries per tile
    int resident_tiles, streamed_tiles; // per sequence
    int first_tile, tiles;
    int first_head, heads;
    int heads_in_l2; // how many heads' streamed tiles fit in the L2 cache
    uint32_t *mask;  // [tiles, streamed_tiles, TILE / WORD, query_tile], or NULL

    // `tile` is relative to the chunk.
    __device__ __forceinline__ int64_t mask_offset(int tile, int streamed, int word) const {
        return (((int64_t)tile * streamed_tiles + streamed) * (TILE / WORD) + word) * query_tile;
    }
};

struct ResidentTile {
    int head, kv_head; // with resident keys, `head` is the first query head of the group
    int sequence;
    int first;    // the tile's first query or key
    int in_chunk; // the tile's index in its chunk
};

// Returns this thread block's head and resident tile. The GPU starts thread blocks in index order,
// and this mapping goes through the heads in batches of `heads_in_l2`. Within a batch, the
// longest-running blocks go first: those with the last queries, or with the first keys.
__device__ __forceinline__ ResidentTile resident_tile(const TileSchedule &s, int group) {
    const int batch_blocks = s.heads_in_l2 * s.tiles, index = (int)blockIdx.x % batch_blocks,
              first_head = (int)blockIdx.x / batch_blocks * s.heads_in_l2,
              heads = min(s.heads_in_l2, s.heads - first_head), order = index / heads;
    const int in_chunk = s.keys_resident ? order : s.tiles - 1 - order,
              tile = s.first_tile + in_chunk;
    const int head = s.first_head + first_head + index % heads;
    return {s.keys_resident ? head * group : head, s.keys_resident ? head : head / group,
            tile / s.resident_tiles,
            tile % s.resident_tiles * (s.keys_resident ? TILE : s.query_tile), in_chunk};
}

// A range of streamed tiles.
struct TileRange {
    int first, end;
};

__device__ __forceinline__ TileRange visible_key_tiles(const SequenceLayout &s,
                                                       const ResidentTile &resident, int queries) {
    return {s.first_key(resident.sequence, resident.first) / TILE,
            s.last_key(min(resident.first + queries, s.queries) - 1) / TILE + 1};
}

// Returns the query tiles that attend to the resident keys. They form a contiguous range, because a
// later query's document never starts earlier. The whole thread block must call this.
__device__ __forceinline__ TileRange attending_query_tiles(const SequenceLayout &s,
                                                           const ResidentTile &resident) {
    const int query = s.queries_before(resident.first);
    TileRange range = {query / TILE, query / TILE};
    for (int found = THREADS; found == THREADS; range.end += found) {
        const int tested = max(query, (range.end + thread_index()) * TILE);
        found = __syncthreads_count(tested < s.queries &&
                                    s.first_key(resident.sequence, tested) < resident.first + TILE);
    }
    return range;
}

__device__ __forceinline__ uint32_t bits_below(int count) {
    return count >= WORD ? ~0U : (1U << max(count, 0)) - 1;
}

// Locates a warp's 32 x 32 logits: the tile's first query and key, and the warp's offset in it.
struct WarpTile {
    int tile_query, tile_key, m, n;
};

__device__ __forceinline__ WarpTile warp_tile_of(int tile_query, int tile_key) {
    return {tile_query, tile_key, warp_index() / 2 % 2 * 32, warp_index() % 2 * 32};
}

// The mask of a warp tile, with one row per lane. It is loaded before the GEMM to hide the latency.
struct WarpMask {
    uint32_t word; // a bit per selected key, or without a selection the document's first key

    __device__ __forceinline__ WarpMask(const SequenceLayout &s, const TileSchedule &schedule,
                                        const ResidentTile &resident, int streamed,
                                        const WarpTile &at) {
        const int row = at.m + lane_index();
        if (schedule.mask)
            word =
                schedule.mask[schedule.mask_offset(resident.in_chunk, streamed, at.n / WORD) + row];
        else
            word = (uint32_t)s.starts[s.query_row(resident.sequence,
                                                  min(at.tile_query + row, s.queries - 1))];
    }

    // Sets the logits of masked pairs to -infinity.
    __device__ __forceinline__ void apply(Accum (&logits)[2][2], const SequenceLayout &s,
                                          const TileSchedule &schedule,
                                          const ResidentTile &resident, const WarpTile &at) const {
        const int key = at.tile_key + at.n, query = at.tile_query + at.m + lane_index();
        const uint32_t visible =
            schedule.mask ? word
                          : bits_below(query < s.queries ? s.last_key(query) + 1 - key : 0) &
                                ~bits_below((int)word - s.key_row(resident.sequence, key));
        if (__all_sync(ALL_LANES, visible == ~0U))
            return;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const uint32_t bits =
                __shfl_sync(ALL_LANES, visible, accum_row(2 * r)) >> accum_col(0, 0);
#pragma unroll
            for (int j = 0; j < 8; j++) {
                if (!(bits >> (j / 2 * 8 + j % 2) & 1))
                    logits[r / 2][j / 4].v[j / 2 % 2][r % 2 * 2 + j % 2] = -INFINITY;
            }
        }
    }
};

// Turns rows [first_row, end_row) of the selection into a bit mask, with one thread per 8 keys.
// The keys are sorted, so a thread needs only one atomic for each word of the mask.
static __global__ void mark_selected(Tensor selection, SequenceLayout s, TileSchedule schedule,
                                     int first_row, int end_row) {
    const int64_t vec8s = ceil_div(selection.cols, VEC8), row = first_row + grid_index() / vec8s;
    if (row >= end_row)
        return;
    const int sequence = (int)row / s.queries, query = (int)row % s.queries,
              query_tile = query / schedule.query_tile, first = (int)(grid_index() % vec8s) * VEC8,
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
        const int tile = sequence * schedule.resident_tiles - schedule.first_tile +
                         (schedule.keys_resident ? key / TILE : query_tile);
        if (tile >= 0 && tile < schedule.tiles)
            atomicOr(schedule.mask +
                         schedule.mask_offset(tile,
                                              schedule.keys_resident ? query_tile : key / TILE,
                                              key % TILE / WORD) +
                         query % schedule.query_tile,
                     bits);
        bits = 0;
    }
}

inline void make_mask(const FlashParams &p, const TileSchedule &schedule) {
    const int64_t words =
        (int64_t)schedule.tiles * schedule.streamed_tiles * schedule.query_tile * TILE / WORD;
    CUDA_CHECK(
        cudaMemsetAsync(schedule.mask, 0, (size_t)words * sizeof *schedule.mask, COMPUTE_STREAM));
    const int last_tile = schedule.first_tile + schedule.tiles - 1,
              first_row = schedule.first_tile / schedule.resident_tiles * p.sequences.queries,
              end_row = (last_tile / schedule.resident_tiles + 1) * p.sequences.queries;
    const int64_t threads = (end_row - first_row) * ceil_div(p.selection.cols, VEC8);
    launch(mark_selected, {{ceil_div(threads, THREADS)}, THREADS}, p.selection, p.sequences,
           schedule, first_row, end_row);
}

// Builds each chunk's mask, and calls callback() with a schedule of all heads for that chunk.
// Chunks exist to bound the workspace. A launch that needs none is a single chunk.
template <typename Callback>
void for_each_chunk(const FlashParams &p, bool keys_resident, int query_tile, uint32_t *mask,
                    Callback callback) {
    constexpr int64_t CACHED_BYTES = 32 << 20;
    const SequenceLayout &s = p.sequences;
    const int query_tiles = (int)ceil_div(s.queries, query_tile),
              key_tiles = (int)ceil_div(s.keys, TILE);
    const int64_t row_bytes = 2 * (int64_t)(p.x.q_nope.step + p.x.out.step),
                  head_bytes = keys_resident ? row_bytes * s.queries * p.group
                                             : ceil_div(row_bytes * s.keys, p.group);
    const int heads = keys_resident ? p.heads / p.group : p.heads;
    TileSchedule schedule = {.keys_resident = keys_resident,
                             .query_tile = query_tile,
                             .resident_tiles = keys_resident ? key_tiles : query_tiles,
                             .streamed_tiles = keys_resident ? query_tiles : key_tiles,
                             .heads = heads,
                             .heads_in_l2 = (int)min_i64(ceil_div(CACHED_BYTES, head_bytes), heads),
                             .mask = mask};
    const bool has_workspace = mask || (keys_resident && tensor_present(p.x.k_rope.first));
    const int all = s.count * schedule.resident_tiles,
              chunk = has_workspace ? FLASH_CHUNK / (keys_resident ? TILE : query_tile) : all;
    for (; schedule.first_tile < all; schedule.first_tile += chunk) {
        schedule.tiles = (int)min_i64(chunk, all - schedule.first_tile);
        if (mask)
            make_mask(p, schedule);
        callback(schedule);
    }
}

} // namespace flash
