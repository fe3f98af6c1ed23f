// Linear layers, y = x W^T, for one matrix or for a group of experts, with any LoRA adapters.
//
// This is Megatron's tensor parallelism with sequence parallelism. SHARD_ROWS is a column-parallel
// linear: given only local tokens, it all-gathers its input. SHARD_COLS is a row-parallel linear:
// asked for only local tokens, it reduce-scatters its output. The backward pass does the opposite
// collective. The row counts of the tensors decide whether a collective is needed.
#pragma once

#include "engine/model/lora.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard);

// Gives `weight` a bias, with a name for each of its parts. `second` is NULL if it has one part. A
// row-parallel linear's bias is replicated, and is added after the reduce-scatter.
void linear_declare_bias(Scope scope, Param *weight, const char *first, const char *second);

// A linear layer's input, in any of the forms that it can take.
typedef struct {
    Tensor values;
    Tensor index; // optional: the rows of `values` to use, for experts
    bool gated;   // the input is swiglu(values, gate_scale)
    Tensor gate_scale;
    MxTensor mx;         // if present, the saved MXFP8 input, which replaces the fields above
    int64_t unused_rows; // for experts: the number of unused rows at the end
} LinearInput;

static inline LinearInput linear_input(Tensor values) {
    return (LinearInput){.values = values};
}

// Allocates a [T, inputs] input for `weight`. The tensor is saved for the backward pass, unless
// that pass will recompute the input or use an MXFP8 copy. In those cases it is scratch memory.
Tensor linear_input_rows(const Pass *pass, const Param *weight, const char *name);

// Returns what the backward pass needs of that input: the tensor itself, or a saved MXFP8 copy.
LinearInput linear_save_input(const Pass *pass, const Param *weight, Tensor x);

// out = addend + x W^T + bias. The addend is optional.
void linear_forward(const Pass *pass, const Param *weight, Tensor out, LinearInput x,
                    Tensor addend);

// Computes wgrad, and dgrad: dx = addend + dy W. If dx is absent, it computes only wgrad.
void linear_backward(const Pass *pass, Param *weight, Tensor dx, Tensor dy, LinearInput x,
                     Tensor addend);

// A weight with its output, or with that output's gradient.
typedef struct {
    Param *weight;
    Tensor y;
} Projection;

// These run two linear layers that have the same input. If both are column-parallel, they share one
// all-gather of the input, and one reduce-scatter of its gradient.
void linear_pair_forward(const Pass *pass, const Projection pair[2], Tensor x);
void linear_pair_backward(const Pass *pass, const Projection pair[2], Tensor dx, LinearInput x);

// Allocates scratch memory for swiglu(gate_up).
Tensor activation_buffer(const Pass *pass, Tensor gate_up);

// A grouped GEMM, in which rows offsets[e] to offsets[e + 1] belong to expert e. `swiglu_after` is
// optional: a SwiGLU to apply to `out`, fused into the GEMM if the back end supports that.
void experts_forward(const Pass *pass, const Param *weights, Tensor offsets, Tensor out,
                     LinearInput x, SwigluArgs swiglu_after);

// If x is gated, this also runs the SwiGLU's backward pass: x.values is overwritten with its
// gradient, the scale's gradient goes to `dgate_scale`, and dx is only workspace.
void experts_backward(const Pass *pass, Param *weights, Tensor offsets, Tensor dx, LinearInput dy,
                      LinearInput x, Tensor dgate_scale);
