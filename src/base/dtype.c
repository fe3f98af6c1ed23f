#include "base/dtype.h"

#include <math.h>

#include "base/util.h"

static const char *const NAMES[] = {
    [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16", [DTYPE_F64] = "F64",
    [DTYPE_U8] = "U8",   [DTYPE_I16] = "I16",   [DTYPE_I32] = "I32", [DTYPE_I64] = "I64",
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

static float f16_to_f32(uint16_t half) {
    const int exponent = (half >> 10) & 31, mantissa = half & 1023;
    float magnitude = mantissa ? NAN : INFINITY;
    if (exponent == 0)
        magnitude = ldexpf((float)mantissa, -24);
    else if (exponent < 31)
        magnitude = ldexpf((float)(mantissa + 1024), exponent - 25);
    return half >> 15 ? -magnitude : magnitude;
}

bool dtype_widens_to_f32(Dtype dtype) {
    return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}

void widen_to_f32(float *buffer, Dtype dtype, int64_t count) {
    REQUIRE(dtype_widens_to_f32(dtype));
    if (dtype == DTYPE_F32)
        return;
    for (int64_t i = count - 1; i >= 0; i--) { // backwards: each float lands past unread halves
        uint16_t half;
        memcpy(&half, (const char *)buffer + i * 2, sizeof half);
        buffer[i] = dtype == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
    }
}
