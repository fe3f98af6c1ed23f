// Element types, and conversions between the floating-point ones.
#pragma once

#include <assert.h>
#include <stdint.h>
#include <string.h>

#include "base/error.h"
#include "base/host_device.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files and kernels are little-endian");

typedef enum {
    DTYPE_F32,
    DTYPE_BF16,
    DTYPE_F16,
    DTYPE_F64,
    DTYPE_U8,
    DTYPE_I16,
    DTYPE_I32,
    DTYPE_I64,
    // The remaining types occur only in weight files.
    DTYPE_I8,
    DTYPE_E8M0, // a power of two, for scales
    DTYPE_E4M3
} Dtype;

HOST_DEVICE int64_t dtype_size(Dtype dtype) {
    switch (dtype) {
    case DTYPE_U8:
    case DTYPE_I8:
    case DTYPE_E8M0:
    case DTYPE_E4M3:
        return 1;
    case DTYPE_BF16:
    case DTYPE_F16:
    case DTYPE_I16:
        return 2;
    case DTYPE_F64:
    case DTYPE_I64:
        return 8;
    default:
        return 4;
    }
}

// The names are those of the safetensors format.
const char *dtype_name(Dtype dtype);
bool dtype_from_name(const char *name, Dtype *dtype);

HOST_DEVICE uint32_t f32_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

HOST_DEVICE float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

HOST_DEVICE float bf16_to_f32(uint16_t value) {
    return f32_from_bits((uint32_t)value << 16);
}

// Rounds to nearest, ties to even. A NaN is handled separately, since rounding could carry its
// payload into the sign bit.
HOST_DEVICE uint16_t bf16_from_f32(float value) {
    const uint32_t bits = f32_bits(value);
    if (value != value)
        return 0x7FC0;
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

enum { E4M3_MAX = 448 };

// Decoders for two formats of the OCP microscaling (MX) specification. E8M0 is a power-of-two
// scale, and E2M1 is the four-bit float of MXFP4 and NVFP4.
float e8m0_to_f32(uint8_t code);
float e2m1_to_f32(uint8_t code);

bool dtype_widens_to_f32(Dtype dtype);

// Converts `count` elements at the start of `buffer` to floats, in place.
void widen_to_f32(float *buffer, Dtype dtype, int64_t count);

// Converts floats in place, rounding to nearest with ties to even. E4M3 has no infinity, so it
// saturates.
void narrow_from_f32(float *buffer, Dtype dtype, int64_t count);
