// Counter-based random numbers: a value depends only on its key and index. There is no state to
// save, and any thread or rank can generate any part of a stream.
#pragma once

#include <math.h>
#include <stdint.h>

#include "base/dtype.h"

// The SplitMix64 finalizer.
HOST_DEVICE uint64_t random_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

HOST_DEVICE uint64_t random_bits(uint64_t key, uint64_t index) {
    return random_mix(key + (index + 1) * 0x9E3779B97F4A7C15U);
}

// The key of the stream called `name`.
static inline uint64_t random_key(uint64_t seed, const char *name) {
    uint64_t key = random_bits(seed, 0);
    for (; *name; name++)
        key = random_bits(key, (unsigned char)*name);
    return key;
}

// A 32-bit hash, as a macro so that it also works on vectors. It mixes `x` in place.
#define RANDOM_MIX_32(x) \
    ((x) ^= (x) >> 16, (x) *= 0x7FEB352DU, (x) ^= (x) >> 15, (x) *= 0x846CA68BU, (x) ^= (x) >> 16)

// The Box-Muller transform of two 24-bit numbers. The logarithm and cosine are branch-free series,
// so they give the same bits on every platform and vectorize.
HOST_DEVICE float box_muller(int32_t radial, int32_t angle) {
    // log(m * 2^n) with m near 1, by the series of 2 atanh((m - 1) / (m + 1))
    const uint32_t bits = f32_bits((float)(radial + 1) * 0x1p-24F);
    const int32_t n = ((int32_t)bits - 0x3F3504F3) >> 23; // the constant is the bits of sqrt(1/2)
    const float m = f32_from_bits(bits - ((uint32_t)n << 23)), z = (m - 1) / (m + 1), zz = z * z;
    const float logarithm =
        (float)n * 0.693147181F + z * (((zz * (2.0F / 7) + 2.0F / 5) * zz + 2.0F / 3) * zz + 2);

    // cos(2 pi t) = sin(2 pi (|t - 1/2| - 1/4)), and that angle is within a quarter turn of 0
    const float x = (fabsf((float)angle * 0x1p-24F - 0.5F) - 0.25F) * 6.2831853F, xx = x * x;
    float series = xx * (-1.0F / 39916800.0F) + 1.0F / 362880;
    series = ((series * xx - 1.0F / 5040) * xx + 1.0F / 120) * xx - 1.0F / 6;
    return sqrtf(-2 * logarithm) * (x + x * xx * series);
}

HOST_DEVICE int32_t radial_bits(uint64_t bits) {
    return (int32_t)(bits >> 40);
}

HOST_DEVICE int32_t angle_bits(uint64_t bits) {
    return (int32_t)(bits & 0xFFFFFF);
}

// A sample of the standard normal distribution.
HOST_DEVICE float random_normal(uint64_t key, uint64_t index) {
    const uint64_t bits = random_bits(key, index);
    return box_muller(radial_bits(bits), angle_bits(bits));
}

// Element `index` of a random permutation of [0, count), in constant memory: a Feistel network
// over the next power of four, applied until the result falls in range.
static inline uint64_t random_permute(uint64_t key, uint64_t index, uint64_t count) {
    int half_bits = 1;
    while ((count - 1) >> (2 * half_bits))
        half_bits++;
    const uint64_t mask = ((uint64_t)1 << half_bits) - 1;
    do {
        uint64_t left = index >> half_bits, right = index & mask;
        for (uint64_t round = 0; round < 6; round++) {
            const uint64_t mixed = left ^ (random_bits(random_bits(key, round), right) & mask);
            left = right;
            right = mixed;
        }
        index = left << half_bits | right;
    } while (index >= count);
    return index;
}
