// A head's tiles: how they are copied, and a warp's products of them.
#pragma once

#include "backend/cuda/kernels/expanded/sweep.cuh"

namespace expanded {

constexpr float LOG2_E = 1.4426950408889634F, LN_2 = 0.6931471805599453F;

// The widths that a kernel is compiled for. Narrower heads are padded with zeros. A tile of
// queries or keys has their own part, and from column OWN the shared one.
template <int OWN_, int SHARED_, int VALUE_> struct Shape {
    static constexpr int OWN = OWN_, SHARED = SHARED_, KEY = OWN + SHARED, VALUE = VALUE_;
    static_assert(KEY % 64 == 0 && VALUE % 64 == 0 && VALUE <= KEY);

    static bool holds(HeadWidths w) {
        return w.own <= OWN && w.shared <= SHARED && w.value <= VALUE;
    }
};

// Rows of one head. There may be fewer than a tile has, or more.
struct Rows {
    int first, count, head;
};

__device__ __forceinline__ Rows query_rows(const Sequences &s, const Held &held, int first) {
    return {s.query_row(held.sequence, first), s.queries - first, held.head};
}

__device__ __forceinline__ Rows key_rows(const Sequences &s, const Held &held, int first) {
    return {s.key_row(held.sequence, first), s.keys - first, held.head};
}

// The block starts to fill WIDTH columns of the tile, from FIRST on.
template <int FIRST, int WIDTH, int ROWS, int COLS>
__device__ __forceinline__ void fetch_part(Tile<ROWS, COLS> &tile, const Part &part, Rows rows) {
    constexpr int CHUNKS = WIDTH / OCTET, ACROSS = CHUNKS < 8 ? CHUNKS : 8, DOWN = THREADS / ACROSS;
    const uint16_t *corner = part.row<uint16_t>(rows.first, rows.head);
    if (part.aligned && part.first.cols == WIDTH && rows.count >= ROWS) {
        const int r = thread_index() / ACROSS, c = thread_index() % ACROSS * OCTET;
#pragma unroll
        for (int down = 0; down < ROWS; down += DOWN) {
            const uint16_t *from = corner + (r + down) * part.first.stride + c;
#pragma unroll
            for (int across = 0; across < WIDTH; across += ACROSS * OCTET)
                cp_async_16(&tile.at[r + down][FIRST + c + across], from + across, 16);
        }
        return;
    }
#pragma unroll 1
    for (int chunk = thread_index(); chunk < ROWS * CHUNKS; chunk += THREADS) {
        const int r = chunk / CHUNKS, c = chunk % CHUNKS * OCTET,
                  count = r < rows.count ? (int)part.first.cols - c : 0;
        if (count > 0)
            fetch_chunk(&tile.at[r][FIRST + c], corner + r * part.first.stride + c, count,
                        part.aligned);
        else
            *reinterpret_cast<uint4 *>(&tile.at[r][FIRST + c]) = make_uint4(0, 0, 0, 0);
    }
}

template <typename S, int ROWS>
__device__ __forceinline__ void fetch_parts(Tile<ROWS, S::KEY> &tile, const Part &own,
                                            const Part &shared_part, Rows rows) {
    fetch_part<0, S::OWN>(tile, own, rows);
    fetch_part<S::OWN, S::SHARED>(tile, shared_part, rows);
}

template <int FIRST, int WIDTH, int ROWS, int COLS>
__device__ __forceinline__ void store_part(const Part &part, Rows rows,
                                           const Tile<ROWS, COLS> &tile) {
    constexpr int CHUNKS = WIDTH / OCTET;
#pragma unroll 1
    for (int chunk = thread_index(); chunk < min(ROWS, rows.count) * CHUNKS; chunk += THREADS) {
        const int r = chunk / CHUNKS, c = chunk % CHUNKS * OCTET, count = (int)part.first.cols - c;
        const uint16_t *from = &tile.at[r][FIRST + c];
        uint16_t *to = part.row<uint16_t>(rows.first + r, rows.head);
        if (part.aligned && count >= OCTET) {
            *reinterpret_cast<uint4 *>(to + c) = *reinterpret_cast<const uint4 *>(from);
        } else {
#pragma unroll 1
            for (int i = 0; i < min(count, OCTET); i++)
                to[c + i] = from[i];
        }
    }
}

// Shared memory is what limits these kernels, so registers that are to spare keep the first STEPS
// blocks of a factor that stays the same.
template <int M, int STEPS> struct Kept {
    Fragment at[M][STEPS ? STEPS : 1];

    template <int ROWS, int COLS>
    __device__ __forceinline__ void load(const Tile<ROWS, COLS> &tile, int m) {
#pragma unroll
        for (int i = 0; i < M * STEPS; i++)
            at[i % M][i / M] = left_from_mk(tile, m + i % M * 16, i / M * 16);
    }
};

// dots += rows of `left` from m on, times rows of `right` from n on
template <int M, int N, int STEPS, int ROWS, int DEPTH>
__device__ __forceinline__ void add_dots(Sums (&dots)[M][N], const Kept<M, STEPS> &kept,
                                         const Tile<ROWS, DEPTH> &left, int m,
                                         const Tile<TILE, DEPTH> &right, int n) {
#pragma unroll
    for (int step = 0; step < DEPTH / 16; step++) {
        Fragment lefts[M];
#pragma unroll
        for (int i = 0; i < M; i++)
            lefts[i] = step < STEPS ? kept.at[i][step] : left_from_mk(left, m + i * 16, step * 16);
#pragma unroll
        for (int j = 0; j < N; j++) {
            const Fragment f = right_from_nk(right, n + j * 16, step * 16);
#pragma unroll
            for (int i = 0; i < M; i++)
                multiply_add(dots[i][j], lefts[i], f);
        }
    }
}

// Four neighbouring warps divide a result's columns.
template <int COLS> __device__ __forceinline__ int first_col() {
    return warp_index() % 4 * (COLS / 4);
}

// sums += rows of `weights` from m on, or its columns if TRANSPOSED, times the warp's columns of x
template <bool TRANSPOSED, int M, int N, int ROWS, int COLS>
__device__ __forceinline__ void add_weighted(Sums (&sums)[M][N], const Tile<ROWS, TILE> &weights,
                                             int m, const Tile<TILE, COLS> &x) {
#pragma unroll
    for (int k = 0; k < TILE; k += 16) {
        Fragment lefts[M];
#pragma unroll
        for (int i = 0; i < M; i++)
            lefts[i] = TRANSPOSED ? left_from_km(weights, k, m + i * 16)
                                  : left_from_mk(weights, m + i * 16, k);
#pragma unroll
        for (int j = 0; j < COLS / 64; j++) {
            const Fragment f = right_from_kn(x, k, first_col<COLS>() + j * 16);
#pragma unroll
            for (int i = 0; i < M; i++)
                multiply_add(sums[i][j], lefts[i], f);
        }
    }
}

// Calls visit(element, r) for each, where sum_row(2 * r) is its row.
template <int M, int N, typename Visit>
__device__ __forceinline__ void for_each_sum(Sums (&sums)[M][N], Visit visit) {
#pragma unroll
    for (int block = 0; block < M * N; block++) {
#pragma unroll
        for (int i = 0; i < 8; i++)
            visit(sums[block / N][block % N].v[i / 4][i % 4], block / N * 2 + i / 2 % 2);
    }
}

// The inverse of left_from_sums().
__device__ __forceinline__ Sums sums_from_left(const Fragment &f) {
    const Octet o = unpack_octet(make_uint4(f.r[0], f.r[1], f.r[2], f.r[3]));
    return {{{o.v[0], o.v[1], o.v[2], o.v[3]}, {o.v[4], o.v[5], o.v[6], o.v[7]}}};
}

// The first WIDE blocks of each row of them.
template <int WIDE, int M, int N, int ROWS, int COLS>
__device__ __forceinline__ void store_blocks(Tile<ROWS, COLS> &tile, int m, int n,
                                             const Sums (&sums)[M][N]) {
#pragma unroll
    for (int i = 0; i < M * WIDE; i++)
        store_sums(tile, m + i / WIDE * 16, n + i % WIDE * 16, sums[i / WIDE][i % WIDE]);
}

} // namespace expanded
