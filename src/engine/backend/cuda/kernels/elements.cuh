// Loads and stores F32 and BF16 tensors as floats. The dtype test is a uniform branch, so one
// kernel serves both dtypes.
#pragma once

#include "engine/backend/cuda/kernels/threads.cuh"

HOST_DEVICE bool is_aligned(const void *pointer, int bytes) {
    return (uintptr_t)pointer % (unsigned)bytes == 0;
}

// Returns whether every row starts on a 16-byte boundary.
HOST_DEVICE bool rows_aligned(Tensor t) {
    return is_aligned(t.data, 16) && (t.rows == 1 || t.stride * dtype_size(t.dtype) % 16 == 0);
}

template <typename T> __device__ __forceinline__ T *row_of(const Tensor &t, int64_t row) {
    return reinterpret_cast<T *>(t.data) + row * t.stride;
}

__device__ __forceinline__ float2 unpack_bf16(uint32_t pair) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
}

__device__ __forceinline__ float load(const Tensor &t, int64_t row, int64_t col) {
    return t.dtype == DTYPE_BF16 ? bf16_to_f32(row_of<uint16_t>(t, row)[col])
                                 : row_of<float>(t, row)[col];
}

__device__ __forceinline__ void store(const Tensor &t, int64_t row, int64_t col, float value) {
    if (t.dtype == DTYPE_BF16)
        row_of<uint16_t>(t, row)[col] = (uint16_t)pack_bf16(value, 0);
    else
        row_of<float>(t, row)[col] = value;
}

// Eight adjacent elements of a row. When aligned, they are moved with 16-byte loads and stores.
constexpr int VEC8 = 8;

struct Vec8 {
    float v[VEC8];
};

__device__ __forceinline__ void add_to(Vec8 &sum, const Vec8 &o) {
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        sum.v[i] += o.v[i];
}

__device__ __forceinline__ Vec8 unpack_vec8(uint4 bits) {
    const float2 a = unpack_bf16(bits.x), b = unpack_bf16(bits.y), c = unpack_bf16(bits.z),
                 d = unpack_bf16(bits.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ __forceinline__ uint4 pack_vec8(const Vec8 &o) {
    return make_uint4(pack_bf16(o.v[0], o.v[1]), pack_bf16(o.v[2], o.v[3]),
                      pack_bf16(o.v[4], o.v[5]), pack_bf16(o.v[6], o.v[7]));
}

// Elements past the last column are read as zeros.
__device__ __forceinline__ Vec8 load_vec8(const Tensor &t, int64_t row, int64_t col) {
    const bool is_bf16 = t.dtype == DTYPE_BF16;
    const char *at = t.data + (row * t.stride + col) * (is_bf16 ? 2 : 4);
    if (col + VEC8 <= t.cols && is_aligned(at, 16)) {
        if (is_bf16)
            return unpack_vec8(*reinterpret_cast<const uint4 *>(at));
        const float4 a = reinterpret_cast<const float4 *>(at)[0],
                     b = reinterpret_cast<const float4 *>(at)[1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    Vec8 o;
#pragma unroll
    for (int i = 0; i < VEC8; i++)
        o.v[i] = col + i < t.cols ? load(t, row, col + i) : 0;
    return o;
}

// Nothing is written past the last column.
__device__ __forceinline__ void store_vec8(const Tensor &t, int64_t row, int64_t col,
                                           const Vec8 &o) {
    const bool is_bf16 = t.dtype == DTYPE_BF16;
    char *at = t.data + (row * t.stride + col) * (is_bf16 ? 2 : 4);
    if (col + VEC8 > t.cols || !is_aligned(at, 16)) {
#pragma unroll
        for (int i = 0; i < VEC8; i++) {
            if (col + i < t.cols)
                store(t, row, col + i, o.v[i]);
        }
    } else if (is_bf16) {
        *reinterpret_cast<uint4 *>(at) = pack_vec8(o);
    } else {
        reinterpret_cast<float4 *>(at)[0] = make_float4(o.v[0], o.v[1], o.v[2], o.v[3]);
        reinterpret_cast<float4 *>(at)[1] = make_float4(o.v[4], o.v[5], o.v[6], o.v[7]);
    }
}
