// All the inline PTX. tests/emulator/include/ has a header of the same name with host versions.
#pragma once

#include <stdint.h>

// Returns the block's dynamic shared memory. Kernels use no static shared memory.
__device__ __forceinline__ char *shared_memory() {
    extern __shared__ __align__(128) char bytes[];
    return bytes;
}

__device__ __forceinline__ uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

// ---- Instructions that a whole warp executes

// Computes d += a * b (a is 16 x 16, b is 16 x 8). With g = lane / 4, t = lane % 4 * 2, a lane has:
//   d: elements [g][t], [g][t + 1], [g + 8][t] and [g + 8][t + 1]
//   a: the horizontal pairs that start at [g][t], [g + 8][t], [g][t + 8] and [g + 8][t + 8]
//   b: the vertical pairs that start at [t][g] and [t + 8][g]
__device__ __forceinline__ void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
                 "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 i + j points to row j of
// matrix i, aligned to 16 bytes. r[i] gets the pair at [g][t] of matrix i, or of its transpose.
__device__ __forceinline__ void ldmatrix(uint32_t (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&r)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row))
                 : "memory");
}

__device__ __forceinline__ void stmatrix(void *row, const uint32_t (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
}

// A named barrier for `threads` threads, in whole warps. Numbers go up to 15, and __syncthreads()
// uses 0. Warps reach it from different call sites, which barrier.sync.aligned would forbid.
__device__ __forceinline__ void barrier(int number, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// ---- Asynchronous copies from global to shared memory

// Copies the first `bytes` of `from`, and zero-fills up to 16 bytes. Both pointers are aligned to
// 16 bytes, and `from` must point to global memory even if nothing is read.
__device__ __forceinline__ void cp_async_16(void *to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

// This is cp_async_16() for 4 bytes.
__device__ __forceinline__ void cp_async_4(void *to, const void *from, int bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes)
                 : "memory");
}

// Copies 16 bytes if `reads` is true. Otherwise writes zeros, and `from` need only be aligned. This
// is one machine instruction, whereas a variable byte count takes about six.
__device__ __forceinline__ void cp_async_16_if(void *to, const void *from, bool reads) {
    asm volatile("{ .reg .pred skips; setp.eq.u32 skips, %2, 0; "
                 "cp.async.cg.shared.global [%0], [%1], 16, skips; }" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"((uint32_t)reads)
                 : "memory");
}

// Commits this thread's outstanding copies as one group, which may be empty.
__device__ __forceinline__ void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the newest PENDING groups. Other threads see the bytes after a barrier.
template <int PENDING> __device__ __forceinline__ void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Instructions that a single thread executes

// A vector atomic add to global memory that is aligned to 16 bytes. It flushes subnormals to zero.
__device__ __forceinline__ void add_atomically(float *to, float a, float b, float c, float d) {
    asm volatile(
        "red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "f"(a),
        "f"(b), "f"(c), "f"(d)
        : "memory");
}

// Rounds to nearest even, with `first` in the low half. A NaN becomes 0x7FFF.
__device__ __forceinline__ uint32_t pack_bf16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Rounds and packs like pack_bf16(), but saturates at 448. A NaN becomes 0x7F.
__device__ __forceinline__ uint16_t pack_e4m3(float first, float second) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

__device__ __forceinline__ float2 unpack_e4m3(uint16_t pair) {
    float2 values;
    asm("{ .reg .b32 both; .reg .b16 low, high; cvt.rn.f16x2.e4m3x2 both, %2; "
        "mov.b32 {low, high}, both; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "h"(pair));
    return values;
}

// Returns 2^x to within 2 ulp. A subnormal result is flushed to zero.
__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
