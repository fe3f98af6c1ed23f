// random_normal(), a vector at a time. Nothing is fused, so every instruction set gives the same
// bits.
#include "base/random.h"

#include "backend/cpu/kernels/vector.h"

enum { BATCH = 64 };

// cos(2 pi t) = sin(2 pi (|t - 1/2| - 1/4)), and that angle is within a quarter turn of 0.
INLINE Vec cosine_of_turn(Vec t) {
    const Vec x = ((Vec)((VecI)(t - 0.5F) & INT32_MAX) - 0.25F) * 6.2831853F, square = x * x;
    Vec series = square * (-1.0F / 39916800) + 1.0F / 362880;
    series = ((series * square - 1.0F / 5040) * square + 1.0F / 120) * square - 1.0F / 6;
    return x + x * square * series;
}

static void fill_normal(const void *args, int64_t first, int64_t end) {
    const FillNormalArgs *a = args;
    for (int64_t row = first; row < end; row++) {
        const Span out = row_span(a->out, row);
        for (int64_t col = 0; col < out.length; col += BATCH) {
            int32_t radials[BATCH], turns[BATCH];
            for (int64_t i = 0; i < BATCH; i++) {
                const uint64_t bits =
                    random_bits(a->key, (uint64_t)(a->first + row * out.length + col + i));
                radials[i] = (int32_t)(bits >> 40) + 1;
                turns[i] = (int32_t)(bits & 0xFFFFFF);
            }
            for (int64_t i = 0; i < min_i64(BATCH, out.length - col); i += LANES) {
                const Vec radial = __builtin_convertvector((VecI)load_f32(radials + i, LANES), Vec),
                          turn = __builtin_convertvector((VecI)load_f32(turns + i, LANES), Vec);
                store(out, col + i,
                      a->scale * (vec_sqrt(-2 * vec_log(radial * 0x1p-24F)) *
                                  cosine_of_turn(turn * 0x1p-24F)));
            }
        }
    }
}

const RandomKernels KERNELS(RANDOM_KERNELS) = {.fill_normal = fill_normal};
