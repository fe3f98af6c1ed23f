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

// Returns element `index` of the stream `key`. It is the SplitMix64 sequence seeded with `key`.
HOST_DEVICE uint64_t random_bits(uint64_t key, uint64_t index) {
    return random_mix(key + (index + 1) * 0x9E3779B97F4A7C15U);
}

// Derives the key of a random stream from the run's seed and the stream's name.
static inline uint64_t random_key(uint64_t seed, const char *name) {
    uint64_t key = random_bits(seed, 0);
    for (; *name; name++)
        key = random_bits(key, (unsigned char)*name);
    return key;
}

// A 32-bit hash, as a macro so that it also works on vectors. It mixes `x` in place.
#define RANDOM_MIX_32(x) \
    ((x) ^= (x) >> 16, (x) *= 0x7FEB352DU, (x) ^= (x) >> 15, (x) *= 0x846CA68BU, (x) ^= (x) >> 16)

// Turns two uniform 24-bit integers into a standard normal sample, by the Box-Muller transform. The
// logarithm and cosine are computed with branch-free power series, which give the same bits on
// every platform and can be vectorized.
HOST_DEVICE float box_muller(int32_t radial, int32_t angle) {
    // Write the uniform sample as m * 2^n, with m between sqrt(1/2) and sqrt(2). Its logarithm is n
    // log(2) + log(m), and log(m) = 2 atanh(z) with z = (m - 1) / (m + 1).
    const uint32_t bits = f32_bits((float)(radial + 1) * 0x1p-24F);
    const int32_t n = ((int32_t)bits - 0x3F3504F3) >> 23; // the constant is the bits of sqrt(1/2)
    const float m = f32_from_bits(bits - ((uint32_t)n << 23)), z = (m - 1) / (m + 1), zz = z * z;
    const float logarithm =
        (float)n * 0.693147181F + z * (((zz * (2.0F / 7) + 2.0F / 5) * zz + 2.0F / 3) * zz + 2);

    // With t = angle / 2^24, cos(2 pi t) = sin(x) for x = 2 pi (|t - 1/2| - 1/4). Since |x| is at
    // most pi/2, a short Taylor series for sin(x) is accurate.
    const float x = (fabsf((float)angle * 0x1p-24F - 0.5F) - 0.25F) * 6.2831853F, xx = x * x;
    float series = xx * (-1.0F / 39916800.0F) + 1.0F / 362880;
    series = ((series * xx - 1.0F / 5040) * xx + 1.0F / 120) * xx - 1.0F / 6;
    return sqrtf(-2 * logarithm) * (x + x * xx * series);
}

// These extract the two arguments of box_muller() from 64 random bits.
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

// Returns element `index` of a random permutation of [0, count), without storing the permutation. A
// Feistel network permutes the integers below the first power of four that is at least `count`. It
// is applied repeatedly until the result is below `count` (cycle walking).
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
