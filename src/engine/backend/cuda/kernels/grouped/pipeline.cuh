// One task of the experts' products on tensor cores: a pipeline of copies through shared memory,
// from which each warp makes 64 x 64 of the tile.
#pragma once

#include "engine/backend/cuda/kernels/grouped/tasks.cuh"
#include "engine/backend/cuda/kernels/tiles.cuh"

constexpr int STEP = 64; // of the depth, in each stage
constexpr int WARP_SIDE = 64, BLOCKS = WARP_SIDE / 16;

// Feeds the stages with one factor, whose depth runs DOWN its rows or else along them. Eight
// neighbouring threads copy 128 bytes of a row.
template <int LANES, bool DOWN, int THREADS> struct Feed {
    static constexpr int ROWS = DOWN ? STEP : LANES, COLS = DOWN ? LANES : STEP,
                         ROWS_AT_ONCE = THREADS / 8, OWN_ROWS = ROWS / ROWS_AT_ONCE;
    using DsaPhase = Tile<ROWS, COLS>;

    Panel panel;
    bool aligned;
    int rows[OWN_ROWS]; // for the next fetch, so that no copy waits for its index

    // Even a lone row's stride counts, since the rows that are not read have addresses too.
    __device__ __forceinline__ explicit Feed(const Panel &p)
        : panel(p), aligned(is_aligned(p.values->data, 16) &&
                            (p.values->stride | p.values->cols) % VEC8 == 0) {
        look_up_rows();
    }

    __device__ __forceinline__ void look_up_rows() {
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = panel.source_row(thread_index() / 8 + i * ROWS_AT_ONCE);
    }

    __device__ __forceinline__ void fetch_aligned(DsaPhase &stage) const {
        const Tensor &values = *panel.values;
        const int c = thread_index() % 8 * VEC8, col = panel.first_col + c;
        const char *column = values.data + 2 * col;
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++) {
            const char *from = column + (int64_t)rows[i] * (2 * (int)values.stride);
#pragma unroll
            for (int j = 0; j < COLS; j += 8 * VEC8)
                cp_async_16_if(&stage.at[thread_index() / 8 + i * ROWS_AT_ONCE][c + j],
                               from + 2 * j, rows[i] >= 0 && col + j < (int)values.cols);
        }
    }

    __device__ __forceinline__ void fetch_next(DsaPhase &stage) {
        if (aligned)
            fetch_aligned(stage);
        else
            fetch_tile<THREADS>(stage, *panel.values, panel.first_col, false,
                                [&](int r) { return panel.source_row(r); });
        if (DOWN) {
            panel.first_row += STEP;
            look_up_rows();
        } else {
            panel.first_col += STEP;
        }
    }
};

template <int ROWS_, int COLS_, int STAGES, bool LEFT_DOWN, bool RIGHT_DOWN> struct Pipeline {
    static constexpr int ROWS = ROWS_, COLS = COLS_, WARPS_ACROSS = COLS / WARP_SIDE,
                         THREADS = ROWS / WARP_SIDE * WARPS_ACROSS * WARP;
    static constexpr bool TRANSPOSES = !RIGHT_DOWN;
    using Left = Feed<ROWS, LEFT_DOWN, THREADS>;
    using Right = Feed<COLS, RIGHT_DOWN, THREADS>;

    struct DsaPhase {
        typename Left::DsaPhase left;
        typename Right::DsaPhase right;
    };

    union Shared {
        DsaPhase stages[STAGES];
        float sums[ROWS][COLS + VEC8];
    };

    struct Fragments {
        Fragment left[BLOCKS], right[BLOCKS];
    };

    static __device__ __forceinline__ void read(Fragments &f, const DsaPhase &s, int m, int n,
                                                int k) {
#pragma unroll
        for (int i = 0; i < BLOCKS; i++) {
            f.left[i] = LEFT_DOWN ? left_from_km(s.left, k, m + 16 * i)
                                  : left_from_mk(s.left, m + 16 * i, k);
            f.right[i] = RIGHT_DOWN ? right_from_kn(s.right, k, n + 16 * i)
                                    : right_from_nk(s.right, n + 16 * i, k);
        }
    }

    static __device__ __forceinline__ void add(Sums (&sums)[BLOCKS][BLOCKS], const Fragments &f) {
#pragma unroll
        for (int i = 0; i < BLOCKS * BLOCKS; i++)
            multiply_add(sums[i / BLOCKS][i % BLOCKS], f.left[i / BLOCKS], f.right[i % BLOCKS]);
    }

    static __device__ __forceinline__ void keep(Shared &s, int m, int n,
                                                const Sums (&sums)[BLOCKS][BLOCKS]) {
#pragma unroll
        for (int i = 0; i < BLOCKS * BLOCKS; i++) {
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                const int half = pair / 2, first = pair % 2 * 2;
                const float *v = sums[i / BLOCKS][i % BLOCKS].v[half];
                float *to = &s.sums[m + i / BLOCKS * 16 + sum_row(first)]
                                   [n + i % BLOCKS * 16 + sum_col(half, first)];
                *reinterpret_cast<float2 *>(to) = make_float2(v[first], v[first + 1]);
            }
        }
    }

    // Leaves the task's product in s.sums, for any thread to read.
    static __device__ __forceinline__ void multiply(Shared &s, const Task &task) {
        // Warps beyond a small task's edge only copy. Each row of warps is turned by two, so that
        // whichever edge it is, the rest are on different schedulers.
        const int warp = __shfl_sync(ALL_LANES, warp_index(), 0), down = warp / WARPS_ACROSS,
                  m = down * WARP_SIDE, n = (warp + 2 * down) % WARPS_ACROSS * WARP_SIDE;
        const bool busy = m < task.rows && (task.right.twin ? n % TWIN_LANES : n) < task.cols;
        const int steps = (task.depth + STEP - 1) / STEP;
        Left left(task.left);
        Right right(task.right);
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

        // Fragments are read one product ahead, even across the barrier between two stages.
        Sums sums[BLOCKS][BLOCKS] = {};
        Fragments f[2] = {};
        if (busy && steps)
            read(f[0], s.stages[0], m, n, 0);
#pragma unroll 1
        for (int step = 0, full = 0, empty = STAGES - 1; step < steps; step++) {
            const bool fetches = step + STAGES - 1 < steps;
#pragma unroll
            for (int part = 0; part < STEP / 16; part++) {
                if (part == STEP / 16 - 1) {
                    cp_async_commit();
                    cp_async_wait<STAGES - 2>();
                    __syncthreads();
                    empty = full;
                    full = full == STAGES - 1 ? 0 : full + 1;
                }
                if (busy) {
                    read(f[(part + 1) % 2], s.stages[full], m, n, (part + 1) * 16 % STEP);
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
            keep(s, m, n, sums);
        __syncthreads();
    }
};
