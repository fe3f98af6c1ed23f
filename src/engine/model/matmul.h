// The three products of one matrix, or of each row's expert. Their precision is decided here.
//
// In MXFP8 each product quantises both factors along the axis that it sums over, always from the
// BF16 tensor: turning codes on their side would be wrong.
#pragma once

#include "engine/model/params.h"
#include "engine/model/pass.h"

// The activations in a product.
typedef struct {
    Tensor values;
    Tensor index;       // optional: the rows of `values` to use, for experts
    int64_t spare_rows; // for experts: the last so many are not in use
    bool quantized;     // they were decoded from MXFP8, with blocks along the tokens
    bool shifted;       // gathering the tokens has moved those blocks off multiples of 32
} MatmulOperand;

// Rows offsets[e] to offsets[e + 1] belong to expert e. Without experts, `offsets` is absent.
typedef struct {
    const Pass *pass;
    Tensor offsets;
    const Gating *gating; // optional, for the experts' matmul_apply()
} MatmulContext;

// out = addend + x W^T going forward, and addend + x W going back. The addend is optional, and for
// experts it can only be `out`.
void matmul_apply(MatmulContext g, const Param *weight, Tensor out, MatmulOperand x, Tensor addend,
                  bool forward);

void matmul_wgrad(MatmulContext g, Param *weight, MatmulOperand dy, MatmulOperand x);

// Where quantising that operand is to be recorded; absent unless the pass measures.
Tensor operand_statistics(const Pass *pass, const Param *weight, LinearOperand operand);
