// MXFP8 arithmetic, and quantization of a 128 x 128 tile along either axis.
//
// Each thread holds an 8 x 8 subtile in registers, so transposing a tile is free. Four adjacent
// threads share each MXFP8 block of 32 elements.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

// Returns the smallest E8M0 scale that does not clip `largest`. E4M3's maximum is 1.75 * 2^8, so
// the scale is the exponent of `largest` minus 8, plus one if its significand exceeds 1.75. Adding
// 0x1FFFFF carries into the exponent in exactly that case.
__device__ __forceinline__ int mx_scale_for(float largest) {
    const int exponent = (int)((__float_as_uint(largest) + 0x1FFFFF) >> 23);
    return largest == INFINITY ? 254 : max(exponent - 8, 0);
}

// Returns 2^(scale - 127). For scale 0 that is a subnormal float, whose bits are 1 << 22.
__device__ __forceinline__ float mx_scale_value(int scale) {
    return __uint_as_float(max((unsigned)scale << 23, 1U << 22));
}

// Returns the scale of the MXFP8 block that `vec` is a quarter of. The whole warp calls this.
__device__ __forceinline__ int mx_block_scale(const Vec8 &vec) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        largest = fmaxf(largest, fabsf(vec.v[i]));
    return mx_scale_for(warp_max<MX_BLOCK / VEC8>(largest));
}

// Returns eight E4M3 codes, with the first in the lowest byte.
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

// Loads the raw bits of eight BF16 elements. Elements outside the matrix are read as zeros.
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

// One thread's part of a tile. With COLWISE, K and the MXFP8 blocks run down the source's columns.
template <bool COLWISE> struct MxSubtile {
    int outer, k; // the subtile's first outer index and first K index within the tile
    uint4 rows[VEC8];

    // load(row, col) returns eight BF16 elements of the source, relative to the tile's corner.
    template <typename Load> __device__ __forceinline__ explicit MxSubtile(Load load) {
        const int t = thread_index();
        // With COLWISE, a warp has 64 rows of 32 columns, so it reads and writes 64-byte segments.
        outer = VEC8 * (COLWISE ? t / 8 % 16 : t / 16);
        k = VEC8 * (COLWISE ? t % 8 + t / 128 * 8 : t % 16);
#pragma unroll
        for (int i = 0; i < VEC8; i++)
            rows[i] = COLWISE ? load(k + i, outer) : load(outer + i, k);
    }

    // Returns the eight values along K at outer index outer + i. Call this from an unrolled loop.
    __device__ __forceinline__ Vec8 vec(int i) const {
        Vec8 values;
#pragma unroll
        for (int j = 0; j < VEC8; j++)
            values.v[j] = unpack_vec8(rows[COLWISE ? j : i]).v[COLWISE ? i : j];
        return values;
    }
};

// A block of MX_TILE_THREADS threads writes all codes and scales of the tile of `out` that starts
// at (first_outer, first_k). The subtiles must hold zeros where `out` is padding.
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
