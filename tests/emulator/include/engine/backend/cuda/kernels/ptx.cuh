// Host versions of the functions in the real kernels/ptx.cuh, which documents them.
#pragma once

#include "emulator/instructions.h"

inline char *shared_memory() {
    return emulator_shared;
}

inline void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator_mma(d, a, b0, b1);
}

inline void ldmatrix(uint32_t (&r)[4], const void *row) {
    emulator_ldmatrix(r, row, false);
}

inline void ldmatrix_transposed(uint32_t (&r)[4], const void *row) {
    emulator_ldmatrix(r, row, true);
}

inline void stmatrix(void *row, const uint32_t (&r)[4]) {
    emulator_stmatrix(row, r);
}

inline void barrier(int number, int threads) {
    emulator_barrier(number, threads, false);
}

inline void cp_async_16(void *to, const void *from, int bytes) {
    emulator_copy_start(to, from, 16, bytes);
}

inline void cp_async_4(void *to, const void *from, int bytes) {
    emulator_copy_start(to, from, 4, bytes);
}

inline void cp_async_16_if(void *to, const void *from, bool reads) {
    RULE((uintptr_t)from % 16 == 0, "cp.async is misaligned, though it reads nothing");
    emulator_copy_start(to, reads ? from : nullptr, 16, reads ? 16 : 0);
}

inline void cp_async_commit() {
    emulator_copy_commit();
}

template <int PENDING> void cp_async_wait() {
    emulator_copy_wait(PENDING);
}

inline float flushed(float x) {
    return fabsf(x) < 0x1p-126F ? x * 0 : x;
}

inline void add_atomically(float *to, float a, float b, float c, float d) {
    RULE((uintptr_t)to % 16 == 0 && emulator_on_device(to, 16), "red needs aligned global memory");
    const float terms[4] = {a, b, c, d};
    for (int i = 0; i < 4; i++)
        to[i] = flushed(flushed(to[i]) + flushed(terms[i]));
}

inline uint32_t pack_bf16(float first, float second) {
    const auto narrow = [](float x) -> uint32_t { return isnan(x) ? 0x7FFF : bf16_from_f32(x); };
    return narrow(first) | narrow(second) << 16;
}

inline uint16_t pack_e4m3(float first, float second) {
    return (uint16_t)(emulator_to_e4m3(first) | emulator_to_e4m3(second) << 8);
}

inline float2 unpack_e4m3(uint16_t pair) {
    return make_float2(emulator_from_e4m3((uint8_t)pair), emulator_from_e4m3((uint8_t)(pair >> 8)));
}

inline float fast_exp2(float x) {
    return flushed(exp2f(x));
}
