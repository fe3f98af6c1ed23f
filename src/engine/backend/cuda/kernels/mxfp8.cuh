// MXFP8's arithmetic, and quantising a tile of 128 x 128 along either axis.
//
// Each thread holds a patch of 8 x 8 in registers, so turning a tile on its side costs nothing. A
// block of 32 belongs to four neighbouring threads.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"
#include "engine/backend/cuda/kernels/sums.cuh"
#include "engine/backend/cuda/workspace/library.h"

// The least that does not clip that magnitude. The largest code is 1.75 * 2^8.
__device__ __forceinline__ int mx_scale_for(float largest) {
    const int exponent = (int)((__float_as_uint(largest) + 0x1FFFFF) >> 23);
    return largest == INFINITY ? 254 : max(exponent - 8, 0);
}

// 2^(scale - 127)
__device__ __forceinline__ float mx_scale_value(int scale) {
    return __uint_as_float(max((unsigned)scale << 23, 1U << 22));
}

// Of the block that this run of 8 is a quarter of. All lanes of the warp call it.
__device__ __forceinline__ int mx_block_scale(const Vec8 &vec) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        largest = fmaxf(largest, fabsf(vec.v[i]));
    return mx_scale_for(warp_max<MX_BLOCK / VEC8>(largest));
}

// Eight codes, the first in the lowest byte.
__device__ __forceinline__ uint2 mx_encode(const Vec8 &vec, int scale) {
    const float inverse = mx_scale_value(254 - scale);
    const auto pair = [&](int i) -> uint32_t {
        return pack_e4m3(vec.v[i] * inverse, vec.v[i + 1] * inverse);
    };
    return make_uint2(pair(0) | pair(2) << 16, pair(4) | pair(6) << 16);
}

__device__ __forceinline__ Vec8 mx_decode(uint2 codes, int scale) {
    const float2 a = unpack_e4m3((uint16_t)codes.x), b = unpack_e4m3((uint16_t)(codes.x >> 16)),
                 c = unpack_e4m3((uint16_t)codes.y), d = unpack_e4m3((uint16_t)(codes.y >> 16));
    const float s = mx_scale_value(scale);
    return {{a.x * s, a.y * s, b.x * s, b.y * s, c.x * s, c.y * s, d.x * s, d.y * s}};
}

// Eight elements of a BF16 matrix as they are stored, with zeros past its last column. A negative
// row, or one past the last, is all zeros.
__device__ __forceinline__ uint4 load_bf16_bits(const Tensor &x, int64_t row, int64_t col) {
    if (row < 0 || row >= x.rows || col >= x.cols)
        return make_uint4(0, 0, 0, 0);
    const uint16_t *at = row_of<uint16_t>(x, row) + col;
    if (col + VEC8 <= x.cols && is_aligned(at, 16))
        return *reinterpret_cast<const uint4 *>(at);
    uint64_t low = 0, high = 0;
#pragma unroll 1
    for (int i = (int)min_i64(x.cols - col, VEC8) - 1; i >= 0; i--) {
        high = high << 16 | low >> 48;
        low = low << 16 | at[i];
    }
    return make_uint4((uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high, (uint32_t)(high >> 32));
}

constexpr int MX_TILE_THREADS = 256;

// A thread's share of a tile. With DOWN, blocks run down the source's columns, which are then the
// lanes; otherwise its rows are.
template <bool COLWISE> struct MxSubtile {
    int outer, k; // its first lane in the tile, and its first place along the depth
    uint4 rows[VEC8];

    // load(row, col) gives eight BF16 of the source from there on, counted from the tile's corner.
    template <typename Load> __device__ __forceinline__ explicit MxSubtile(Load load) {
        const int t = thread_index();
        // Going down, a warp has 64 rows of 32 columns: it reads and writes 64 bytes in a piece.
        outer = VEC8 * (COLWISE ? t / 8 % 16 : t / 16);
        k = VEC8 * (COLWISE ? t % 8 + t / 128 * 8 : t % 16);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            rows[i] = COLWISE ? load(k + i, outer) : load(outer + i, k);
    }

    // The values of lane + i, from `k` on. Call it from an unrolled loop.
    __device__ __forceinline__ Vec8 vec(int i) const {
        Vec8 values;
#pragma unroll
        for (int j = 0; j < VEC8; j++)
            values.v[j] = unpack_vec8(rows[COLWISE ? j : i]).v[COLWISE ? i : j];
        return values;
    }
};

// A block of MX_TILE_THREADS writes every code and scale of the tile of `out` that starts k that
// lane and depth. Patches have zeros for the padding.
template <bool COLWISE>
__device__ __forceinline__ void pack_tile(const PackedMx &out, int64_t first_outer, int64_t first_k,
                                          const MxSubtile<COLWISE> &subtile) {
    const int64_t outer = first_outer + subtile.outer, k = first_k + subtile.k;
    uint8_t *codes = out.codes + outer * out.depth + k,
            *scales = out.scales + packed_scale_index(out.depth, outer, k);
#pragma unroll
    for (int i = 0; i < VEC8; i++) {
        const Vec8 vec = subtile.vec(i);
        const int scale = mx_block_scale(vec);
        *reinterpret_cast<uint2 *>(codes + i * out.depth) = mx_encode(vec, scale);
        if (subtile.k % MX_BLOCK == 0)
            scales[packed_scale_index(PACKED_TILE, i, 0)] = (uint8_t)scale;
    }
}
