// Counter-based random numbers: a value depends on its key and index alone. There is no state to
// save, and any thread or rank can make any part of a stream.
#pragma once

#include <math.h>
#include <stdint.h>

// The SplitMix64 finaliser.
static inline uint64_t random_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

static inline uint64_t random_bits(uint64_t key, uint64_t index) {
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

// N(0, 1), by the Box-Muller transform.
static inline float random_normal(uint64_t key, uint64_t index) {
    const uint64_t bits = random_bits(key, index);
    const float radial = (float)((bits >> 40) + 1) * 0x1p-24F; // (0, 1]
    const float turn = (float)(bits & 0xFFFFFF) * 0x1p-24F;
    return sqrtf(-2 * logf(radial)) * cosf(6.2831853F * turn);
}

// Element `index` of a random permutation of [0, count), in constant memory: a Feistel network
// over the next even power of two, applied until the result falls in range.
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
