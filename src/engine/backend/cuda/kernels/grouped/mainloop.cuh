// The main loop of the grouped GEMMs on tensor cores: a multistage cp.async pipeline through shared
// memory, from which each warp computes 64 x 64 of the output tile.
#pragma once

#include "engine/backend/cuda/kernels/grouped/scheduler.cuh"
#include "engine/backend/cuda/kernels/tiles.cuh"

constexpr int TILE_K = 64; // the K extent of one pipeline stage
constexpr int WARP_TILE = 64, FRAGMENTS = WARP_TILE / 16;

// Loads one operand into the pipeline stages. With COLWISE, K runs down the columns, and otherwise
// along the rows. Eight adjacent threads copy 128 bytes of a row.
template <int OUTER, bool COLWISE, int THREADS> struct TileLoader {
    static constexpr int ROWS = COLWISE ? TILE_K : OUTER, COLS = COLWISE ? OUTER : TILE_K,
                         ROWS_AT_ONCE = THREADS / 8, THREAD_ROWS = ROWS / ROWS_AT_ONCE;
    using PipelineStage = Tile<ROWS, COLS>;

    OperandPanel panel;
    bool aligned;
    int rows[THREAD_ROWS]; // prefetched gather indices, so that no copy waits for its index

    // `aligned` requires an aligned stride even if the matrix has one row. A row that is
    // zero-filled instead of read still passes an address to cp.async, and that address must be
    // aligned.
    __device__ __forceinline__ explicit TileLoader(const OperandPanel &p)
        : panel(p), aligned(is_aligned(p.values->data, 16) &&
                            (p.values->stride | p.values->cols) % VEC8 == 0) {
        look_up_rows();
    }

    __device__ __forceinline__ void look_up_rows() {
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            rows[i] = panel.source_row(thread_index() / 8 + i * ROWS_AT_ONCE);
    }

    __device__ __forceinline__ void fetch_aligned(PipelineStage &stage) const {
        const Tensor &values = *panel.values;
        const int c = thread_index() % 8 * VEC8, col = panel.first_col + c;
        const char *column = values.data + 2 * col;
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            const char *from = column + (int64_t)rows[i] * (2 * (int)values.stride);
#pragma unroll
            for (int j = 0; j < COLS; j += 8 * VEC8)
                cp_async_16_if(&stage.at[thread_index() / 8 + i * ROWS_AT_ONCE][c + j],
                               from + 2 * j, rows[i] >= 0 && col + j < (int)values.cols);
        }
    }

    __device__ __forceinline__ void fetch_next(PipelineStage &stage) {
        if (aligned)
            fetch_aligned(stage);
        else
            fetch_tile<THREADS>(stage, *panel.values, panel.first_col, false,
                                [&](int r) { return panel.source_row(r); });
        if (COLWISE) {
            panel.first_row += TILE_K;
            look_up_rows();
        } else {
            panel.first_col += TILE_K;
        }
    }
};

template <int ROWS_, int COLS_, int STAGES, bool A_COLWISE, bool B_COLWISE> struct GemmMainloop {
    static constexpr int ROWS = ROWS_, COLS = COLS_, WARPS_ACROSS = COLS / WARP_TILE,
                         THREADS = ROWS / WARP_TILE * WARPS_ACROSS * WARP;
    static constexpr bool TRANSPOSES = !B_COLWISE;
    using LoaderA = TileLoader<ROWS, A_COLWISE, THREADS>;
    using LoaderB = TileLoader<COLS, B_COLWISE, THREADS>;

    struct PipelineStage {
        typename LoaderA::PipelineStage left;
        typename LoaderB::PipelineStage right;
    };

    union Shared {
        PipelineStage stages[STAGES];
        float sums[ROWS][COLS + VEC8];
    };

    struct Fragments {
        Fragment left[FRAGMENTS], right[FRAGMENTS];
    };

    static __device__ __forceinline__ void read(Fragments &f, const PipelineStage &s, int m, int n,
                                                int k) {
#pragma unroll
        for (int i = 0; i < FRAGMENTS; i++) {
            f.left[i] =
                A_COLWISE ? load_a_km(s.left, k, m + 16 * i) : load_a_mk(s.left, m + 16 * i, k);
            f.right[i] =
                B_COLWISE ? load_b_kn(s.right, k, n + 16 * i) : load_b_nk(s.right, n + 16 * i, k);
        }
    }

    static __device__ __forceinline__ void add(Accum (&sums)[FRAGMENTS][FRAGMENTS],
                                               const Fragments &f) {
#pragma unroll
        for (int i = 0; i < FRAGMENTS * FRAGMENTS; i++)
            warp_mma(sums[i / FRAGMENTS][i % FRAGMENTS], f.left[i / FRAGMENTS],
                     f.right[i % FRAGMENTS]);
    }

    static __device__ __forceinline__ void
    store_to_shared(Shared &s, int m, int n, const Accum (&sums)[FRAGMENTS][FRAGMENTS]) {
#pragma unroll
        for (int i = 0; i < FRAGMENTS * FRAGMENTS; i++) {
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                const int half = pair / 2, first = pair % 2 * 2;
                const float *v = sums[i / FRAGMENTS][i % FRAGMENTS].v[half];
                float *to = &s.sums[m + i / FRAGMENTS * 16 + accum_row(first)]
                                   [n + i % FRAGMENTS * 16 + accum_col(half, first)];
                *reinterpret_cast<float2 *>(to) = make_float2(v[first], v[first + 1]);
            }
        }
    }

    // Leaves the output tile in s.sums, where any thread may read it.
    static __device__ __forceinline__ void multiply(Shared &s, const GemmTile &tile) {
        // Warps beyond the edge of a partial tile only load operands. Each row of warps is rotated
        // by two, which spreads a partial tile's busy warps over different warp schedulers.
        const int warp = __shfl_sync(ALL_LANES, warp_index(), 0), warp_row = warp / WARPS_ACROSS,
                  m = warp_row * WARP_TILE, n = (warp + 2 * warp_row) % WARPS_ACROSS * WARP_TILE;
        const bool busy = m < tile.rows && (tile.right.up_offset ? n % GATE_ROWS : n) < tile.cols;
        const int steps = (tile.depth + TILE_K - 1) / TILE_K;
        LoaderA left(tile.left);
        LoaderB right(tile.right);
#pragma unroll 1
        for (int step = 0; step < STAGES - 1; step++) {
            if (step < steps) {
                left.fetch_next(s.stages[step].left);
                right.fetch_next(s.stages[step].right);
            }
            cp_async_commit();
        }
        cp_async_wait<STAGES - 2>();
        __syncthreads();

        // Fragments are loaded one mma step ahead, even across the barrier between two stages.
        Accum sums[FRAGMENTS][FRAGMENTS] = {};
        Fragments f[2] = {};
        if (busy && steps)
            read(f[0], s.stages[0], m, n, 0);
#pragma unroll 1
        for (int step = 0, full = 0, empty = STAGES - 1; step < steps; step++) {
            const bool fetches = step + STAGES - 1 < steps;
#pragma unroll
            for (int part = 0; part < TILE_K / 16; part++) {
                if (part == TILE_K / 16 - 1) {
                    cp_async_commit();
                    cp_async_wait<STAGES - 2>();
                    __syncthreads();
                    empty = full;
                    full = full == STAGES - 1 ? 0 : full + 1;
                }
                if (busy) {
                    read(f[(part + 1) % 2], s.stages[full], m, n, (part + 1) * 16 % TILE_K);
                    add(sums, f[part % 2]);
                }
                if (part == 0 && fetches)
                    left.fetch_next(s.stages[empty].left);
                if (part == 1 && fetches)
                    right.fetch_next(s.stages[empty].right);
            }
        }
        __syncthreads();
        if (busy)
            store_to_shared(s, m, n, sums);
        __syncthreads();
    }
};
