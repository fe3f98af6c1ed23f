// The vector types of every instruction set. A simd.h includes this once it has defined LANES.
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef int32_t VecI __attribute__((vector_size(4 * LANES)));
typedef uint32_t VecU __attribute__((vector_size(4 * LANES)));
typedef uint16_t VecH __attribute__((vector_size(4 * LANES))); // 2 * LANES 16-bit "halves"

typedef struct {
    Vec left, right;
} VecPair;
