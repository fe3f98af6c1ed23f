// BF16 tiles in shared memory, and the tensor-core fragments that are loaded from them.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

// Rows are padded to an odd number of 16-byte chunks, so ldmatrix has no bank conflicts. The usual
// alternative is an XOR swizzle of the columns, but padding keeps every fragment at a constant
// offset from a lane's first one.
template <int ROWS, int COLS> struct alignas(16) Tile {
    static_assert(ROWS % 8 == 0 && COLS % 16 == 0);
    uint16_t at[ROWS][COLS + VEC8];
};

// Starts an async copy of the first `count` of 8 elements, and zero-fills the others. `count` is
// clamped to [0, 8], and `from` must point to global memory even if nothing is read. Data that is
// not `aligned` to 16 bytes is copied synchronously, which is slow.
__device__ __forceinline__ void fetch_chunk(uint16_t *to, const uint16_t *from, int count,
                                            bool aligned) {
    if (aligned) {
        cp_async_16(to, from, 2 * max(0, min(count, VEC8)));
        return;
    }
#pragma unroll 1
    for (int i = 0; i < VEC8; i++)
        to[i] = i < count ? from[i] : (uint16_t)0;
}

// All THREADS threads start to fill the tile from a BF16 matrix, beginning at `first_col`, a
// multiple of 8. source_row(r) gives the matrix row for tile row r. Negative rows, and columns past
// the end, give zeros. `aligned` must be rows_aligned(matrix).
template <int THREADS, int ROWS, int COLS, typename SourceRow>
__device__ __forceinline__ void fetch_tile(Tile<ROWS, COLS> &tile, const Tensor &matrix,
                                           int first_col, bool aligned, SourceRow source_row) {
    constexpr int CHUNKS = COLS / VEC8, TOTAL = ROWS * CHUNKS;
    const auto fetch = [&](int chunk, bool is_aligned) {
        const int r = chunk / CHUNKS, c = chunk % CHUNKS * VEC8;
        const int64_t row = source_row(r);
        const int count = row < 0 ? 0 : (int)matrix.cols - first_col - c;
        const uint16_t *from =
            count > 0 ? row_of<uint16_t>(matrix, row) + first_col + c : row_of<uint16_t>(matrix, 0);
        fetch_chunk(&tile.at[r][c], from, count, is_aligned);
    };
    if (aligned) {
#pragma unroll
        for (int first = 0; first < TOTAL; first += THREADS) {
            if (TOTAL % THREADS == 0 || first + thread_index() < TOTAL)
                fetch(first + thread_index(), true);
        }
    } else {
#pragma unroll 1
        for (int chunk = thread_index(); chunk < TOTAL; chunk += THREADS)
            fetch(chunk, false);
    }
}

// A 16 x 16 block of a GEMM operand. As operand B, it is two 16 x 8 halves: r[0, 1] and r[2, 3].
struct Fragment {
    uint32_t r[4];
};

// These load a fragment of operand A or B. The suffix gives the tile's layout: `mk` is [M, K].

template <int ROWS, int COLS>
__device__ __forceinline__ Fragment load_a_mk(const Tile<ROWS, COLS> &tile, int m, int k) {
    Fragment f;
    ldmatrix(f.r, &tile.at[m + lane_index() % 16][k + lane_index() / 16 * 8]);
    return f;
}

template <int ROWS, int COLS>
__device__ __forceinline__ Fragment load_a_km(const Tile<ROWS, COLS> &tile, int k, int m) {
    const int lane = lane_index();
    Fragment f;
    ldmatrix_transposed(f.r, &tile.at[k + lane / 16 * 8 + lane % 8][m + lane / 8 % 2 * 8]);
    return f;
}

template <int ROWS, int COLS>
__device__ __forceinline__ Fragment load_b_nk(const Tile<ROWS, COLS> &tile, int n, int k) {
    const int lane = lane_index();
    Fragment f;
    ldmatrix(f.r, &tile.at[n + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
    return f;
}

template <int ROWS, int COLS>
__device__ __forceinline__ Fragment load_b_kn(const Tile<ROWS, COLS> &tile, int k, int n) {
    Fragment f;
    ldmatrix_transposed(f.r, &tile.at[k + lane_index() % 16][n + lane_index() / 16 * 8]);
    return f;
}

// A 16 x 16 accumulator fragment. v[h][i] is at row accum_row(i) and column accum_col(h, i).
struct Accum {
    float v[2][4];
};

__device__ __forceinline__ int accum_row(int i) {
    return lane_index() / 4 + i / 2 * 8;
}

__device__ __forceinline__ int accum_col(int half, int i) {
    return half * 8 + lane_index() % 4 * 2 + i % 2;
}

__device__ __forceinline__ void warp_mma(Accum &sums, const Fragment &left, const Fragment &right) {
    mma_bf16(sums.v[0], left.r, right.r[0], right.r[1]);
    mma_bf16(sums.v[1], left.r, right.r[2], right.r[3]);
}

// Rounds an accumulator to BF16, so that it can be operand A of the next GEMM. The two have the
// same layout, so the values stay in registers.
__device__ __forceinline__ Fragment accum_to_a(const Accum &s) {
    return {{pack_bf16(s.v[0][0], s.v[0][1]), pack_bf16(s.v[0][2], s.v[0][3]),
             pack_bf16(s.v[1][0], s.v[1][1]), pack_bf16(s.v[1][2], s.v[1][3])}};
}

template <int ROWS, int COLS>
__device__ __forceinline__ void store_accum(Tile<ROWS, COLS> &tile, int m, int n, const Accum &s) {
    stmatrix(&tile.at[m + lane_index() % 16][n + lane_index() / 16 * 8], accum_to_a(s).r);
}
