// The kernels on either side of the library's products.
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

// In these, `down` says that the depth runs down x's columns, which are then its lanes. The rows of
// a BF16 `out` lie a multiple of 16 bytes apart, and may be written up to the next such multiple.

void convert_to_packed(PackedMx out, Tensor x, bool colwise);
void convert_to_rounded(Tensor out, Tensor x, bool colwise); // BF16 [lanes, depth]

// `out` is BF16 and lies as x does, with `count` slices of F32 x along its depth, each padded with
// zeros. The digits of `order`, in base 16 from the lowest, name them: 0 has the leading 8 bits.
void convert_to_slices(Tensor out, Tensor x, bool colwise, int count, uint32_t order);

// out = addend + sums. Either may be absent, or be `out`.
void add_sums(Tensor out, Tensor sums, Tensor addend);

// In the library's place, and slowly. Factors that have scales are the codes of a PackedMx.
void fallback_gemm(const MatmulArgs *args, const uint8_t *a_scales, const uint8_t *b_scales);

#ifdef __cplusplus
}
#endif
