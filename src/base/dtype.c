#include "base/dtype.h"

#include <math.h>

#include "base/util.h"

static const char *const NAMES[] = {
    [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16",    [DTYPE_F16] = "F16",      [DTYPE_F64] = "F64",
    [DTYPE_U8] = "U8",   [DTYPE_I16] = "I16",      [DTYPE_I32] = "I32",      [DTYPE_I64] = "I64",
    [DTYPE_I8] = "I8",   [DTYPE_E8M0] = "F8_E8M0", [DTYPE_E4M3] = "F8_E4M3",
};

const char *dtype_name(Dtype dtype) {
    return NAMES[dtype];
}

bool dtype_from_name(const char *name, Dtype *dtype) {
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        if (strcmp(name, NAMES[i]) == 0) {
            *dtype = (Dtype)i;
            return true;
        }
    }
    return false;
}

// A floating-point format with the bit layout of IEEE 754: sign, exponent, mantissa.
typedef struct {
    int bits, mantissa_bits;
    uint32_t bias;
} FloatFormat;

static const FloatFormat F16 = {16, 10, 15}, E4M3 = {8, 3, 7}, E2M1 = {4, 1, 1};
enum { F16_INFINITY = 0x7C00, F16_NAN = 0x7E00, E4M3_NAN = 0x7F };

static inline uint32_t magnitude_of(uint32_t code, FloatFormat format) {
    return code & ((1U << (format.bits - 1)) - 1);
}

// Decodes a finite value. A subnormal code is first decoded as if it had an implicit leading 1,
// which is then subtracted. This avoids FP32 subnormals, which a thread may flush to zero.
static inline float decode(uint32_t code, FloatFormat format) {
    const uint32_t magnitude = magnitude_of(code, format), rebias = (127 - format.bias) << 23;
    const float normal = f32_from_bits((magnitude << (23 - format.mantissa_bits)) + rebias);
    const float value =
        magnitude >> format.mantissa_bits ? normal : 2 * (normal - f32_from_bits(rebias));
    return f32_from_bits(f32_bits(value) | code >> (format.bits - 1) << 31);
}

// Rounds to nearest, ties to even. Magnitudes above `max_code` saturate to it.
static inline uint32_t encode(float value, FloatFormat format, uint32_t max_code, uint32_t nan) {
    const uint32_t dropped = (uint32_t)(23 - format.mantissa_bits), bits = f32_bits(fabsf(value)),
                   rebias = (127 - format.bias) << 23, min_normal = rebias + (1U << 23);
    // For a subnormal result, adding `magic`, whose ULP equals the format's subnormal spacing,
    // makes the FPU round to that spacing. For a normal result, the rounding is done on the bits:
    // add just under half a unit, plus one if the last bit that is kept is odd.
    const uint32_t magic = min_normal + (dropped << 23),
                   subnormal = f32_bits(fabsf(value) + f32_from_bits(magic)) - magic,
                   normal = (bits - rebias + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >>
                            dropped;
    const uint32_t magnitude = bits < min_normal   ? subnormal
                               : normal < max_code ? normal
                                                   : max_code;
    return (isnan(value) ? nan : magnitude) | f32_bits(value) >> 31 << (format.bits - 1);
}

static float f16_to_f32(uint16_t code) {
    const uint32_t magnitude = magnitude_of(code, F16);
    const float value = decode(code, F16);
    return magnitude < F16_INFINITY ? value
                                    : copysignf(magnitude > F16_INFINITY ? NAN : INFINITY, value);
}

static float e4m3_to_f32(uint8_t code) {
    return magnitude_of(code, E4M3) == E4M3_NAN ? NAN : decode(code, E4M3);
}

float e8m0_to_f32(uint8_t code) {
    return code == UINT8_MAX ? NAN : code ? f32_from_bits((uint32_t)code << 23) : 0x1p-127F;
}

float e2m1_to_f32(uint8_t code) {
    return decode(code, E2M1);
}

bool dtype_widens_to_f32(Dtype dtype) {
    return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16 || dtype == DTYPE_E4M3;
}

// Elements are converted through a separate block of this size, so that the loops vectorize.
enum { BLOCK = 1024 };

typedef union {
    uint16_t halves[BLOCK];
    uint8_t bytes[BLOCK];
} Codes;

void widen_to_f32(float *buffer, Dtype dtype, int64_t count) {
    REQUIRE(dtype_widens_to_f32(dtype));
    const int64_t size = dtype_size(dtype);
    // Go backwards, so that the floats do not overwrite elements that are still unread.
    for (int64_t end = count; dtype != DTYPE_F32 && end > 0; end -= BLOCK) {
        const int64_t length = min_i64(end, BLOCK);
        float *values = buffer + end - length;
        Codes codes;
        memcpy(&codes, (const char *)buffer + (end - length) * size, (size_t)(length * size));
        for (int64_t i = 0; dtype == DTYPE_BF16 && i < length; i++)
            values[i] = bf16_to_f32(codes.halves[i]);
        for (int64_t i = 0; dtype == DTYPE_F16 && i < length; i++)
            values[i] = f16_to_f32(codes.halves[i]);
        for (int64_t i = 0; dtype == DTYPE_E4M3 && i < length; i++)
            values[i] = e4m3_to_f32(codes.bytes[i]);
    }
}

void narrow_from_f32(float *buffer, Dtype dtype, int64_t count) {
    REQUIRE(dtype_widens_to_f32(dtype));
    const int64_t size = dtype_size(dtype);
    for (int64_t first = 0; dtype != DTYPE_F32 && first < count; first += BLOCK) {
        const int64_t length = min_i64(count - first, BLOCK);
        const float *values = buffer + first;
        Codes codes;
        for (int64_t i = 0; dtype == DTYPE_BF16 && i < length; i++)
            codes.halves[i] = bf16_from_f32(values[i]);
        for (int64_t i = 0; dtype == DTYPE_F16 && i < length; i++)
            codes.halves[i] = (uint16_t)encode(values[i], F16, F16_INFINITY, F16_NAN);
        for (int64_t i = 0; dtype == DTYPE_E4M3 && i < length; i++)
            codes.bytes[i] = (uint8_t)encode(values[i], E4M3, E4M3_NAN - 1, E4M3_NAN);
        memcpy((char *)buffer + first * size, &codes, (size_t)(length * size));
    }
}
