// The kernels that the GEMM ops launch from C: operand conversion, fallback and grouped GEMMs.
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

// With `colwise`, K runs down the columns of x, and otherwise along its rows. The row stride of a
// BF16 `out` is a multiple of 16 bytes, and each row may be written up to the next such multiple.

void convert_to_packed(PackedMx out, Tensor x, bool colwise);
void convert_to_rounded(Tensor out, Tensor x, bool colwise); // BF16 [outer, depth]

// Splits F32 x into `count` zero-padded BF16 slices, concatenated along K, in the orientation of x.
// Hex digit i of `order`, from the lowest, names the i-th slice; slice 0 has the leading 8 bits.
void convert_to_slices(Tensor out, Tensor x, bool colwise, int count, uint32_t order);

// Computes out = addend + sums. Either input may be absent, or may alias `out`.
void add_sums(Tensor out, Tensor sums, Tensor addend);

// A slow substitute for cuBLASLt. An operand that has scales is the codes of a PackedMx.
void fallback_gemm(const MatmulArgs *args, const uint8_t *a_scales, const uint8_t *b_scales);

#ifdef __cplusplus
}
#endif
