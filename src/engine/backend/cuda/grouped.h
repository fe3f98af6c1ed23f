#pragma once

#include "engine/backend/cuda/workspace/grouped.h"

#ifdef __cplusplus
extern "C" {
#endif

// Runs the grouped GEMM with no quantization, and with only the SwiGLU that `ws` puts in the
// epilogue. `args` may cover a subset of the experts; `expected_rows` then estimates their rows.
void grouped_gemm(const GroupedMatmulArgs *args, const GroupedWorkspace *ws, int64_t expected_rows);

// Computes the experts' weight gradients with no quantization.
void grouped_wgrad(const GroupedWeightGradArgs *args);

// Sets out[i] to the sum of row i of `parts`, added in order. Both tensors are F32.
void sum_rows(Tensor out, Tensor parts);

// Runs SwiGLU's backward pass, and also recomputes its output into `activation` if that is present.
void swiglu_backward_and_forward(const SwigluBackwardArgs *args, Tensor activation);

// A BF16 operand to quantize. Its rows form groups, and no MXFP8 block crosses a group boundary.
typedef struct {
    Tensor values;
    Tensor index; // optional gather index: the row of `values` for each row of the operand
    int64_t rows;
    bool colwise; // MXFP8 blocks run down the columns instead of along the rows

    // The groups are given by `offsets`, or else each has `group_rows` rows. If both are set, the
    // groups have `group_rows` rows, and a group is skipped if `offsets` shows that it is empty.
    Tensor offsets;
    int64_t group_rows;

    bool gated; // the operand is SwiGLU applied to `values`
    Tensor gate_scale;
} GroupedOperand;

void quantize_groups(QuantizedOperand out, const GroupedOperand *operand);

#ifdef __cplusplus
}
#endif
