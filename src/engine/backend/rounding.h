// Stochastic rounding to BF16, the same on every back end: add 16 random bits below the last kept
// one, then truncate. Element i's bits are the low half of RANDOM_MIX_32(rounding_seed() + i).
#pragma once

#include "base/random.h"

typedef enum { ROUNDING_VALUE, ROUNDING_M, ROUNDING_V } RoundingStream;

ANYWHERE uint32_t rounding_seed(uint64_t key, RoundingStream stream) {
    return (uint32_t)random_bits(key, stream);
}
