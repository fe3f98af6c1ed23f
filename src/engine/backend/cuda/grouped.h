// The kernels that the experts' products are made of.
#pragma once

#include "engine/backend/cuda/workspace/grouped.h"

#ifdef __cplusplus
extern "C" {
#endif

// The op, but with factors that count as they are, and only the SwiGLU that the room fuses. It may
// be for only some of the experts, and then `expected_rows` is a guess at how many rows they have.
void grouped_gemm(const GroupedMatmulArgs *args, const GroupedWorkspace *ws, int64_t expected_rows);

// Likewise with factors as they are.
void grouped_wgrad(const GroupedWeightGradArgs *args);

// out[i] = the sum of row i of `parts`, in order. Both are F32.
void sum_rows(Tensor out, Tensor parts);

// The op, which also writes what SwiGLU made going forward.
void swiglu_backward_and_forward(const SwigluBackwardArgs *args, Tensor activation);

// A BF16 factor, in groups of rows that share no block.
typedef struct {
    Tensor values;
    Tensor index; // optional: the row of `values` for each of its own
    int64_t rows;
    bool colwise; // blocks run down its columns

    // The groups are those of `offsets`, or else have `group_rows`. With both, a group is left out
    // if the offsets give it no rows.
    Tensor offsets;
    int64_t group_rows;

    bool gated; // the factor is the SwiGLU of `values`
    Tensor gate_scale;
} GroupedOperand;

void quantize_groups(QuantizedOperand out, const GroupedOperand *operand);

#ifdef __cplusplus
}
#endif
