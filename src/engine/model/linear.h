// y = W x, for one matrix or for each row's expert, with whatever adapters it has.
//
// Tensor parallelism is handled here. With SHARD_ROWS the input may be of this rank's tokens and
// the output of the wide ones, and with SHARD_COLS the reverse. The layer then gathers or sums as
// it must.
#pragma once

#include "engine/model/lora.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard);

// A linear layer's input, in any of the forms that it can take.
typedef struct {
    Tensor values;
    Tensor index; // optional: the rows of `values` to use, for experts
    bool gated;   // the input is swiglu(values, gate_scale)
    Tensor gate_scale;
    MxTensor mx;        // if present, it stands for all of those in the backward pass
    int64_t spare_rows; // for experts: the last so many are not in use
} LinearInput;

static inline LinearInput plain(Tensor values) {
    return (LinearInput){.values = values};
}

// [T, inputs] for an input that is to be kept. It is scratch memory if it will be kept in 8 bits,
// or made again by selective recomputation.
Tensor linear_input_rows(const Pass *pass, const Param *weight, const char *name);

// What the backward pass needs of such an input.
LinearInput linear_keep(const Pass *pass, const Param *weight, Tensor x);

// out = addend + x W^T. The addend is optional.
void linear_forward(const Pass *pass, const Param *weight, Tensor out, LinearInput x,
                    Tensor addend);

// dx = addend + dy W. Without dx, only the weight gets its gradient.
void linear_backward(const Pass *pass, Param *weight, Tensor dx, Tensor dy, LinearInput x,
                     Tensor addend);

// Scratch memory for the SwiGLU of that.
Tensor activation_buffer(const Pass *pass, Tensor gate_up);

// Rows offsets[e] to offsets[e + 1] belong to expert e. `then` is optional: a SwiGLU of `out`.
void experts_forward(const Pass *pass, const Param *weights, Tensor offsets, Tensor out,
                     LinearInput x, SwigluArgs then);

// It goes on through the SwiGLU of a gated x, whose values become their gradient. Then dx is only
// scratch memory, and the scale's gradient goes to `dgate_scale`.
void experts_backward(const Pass *pass, Param *weights, Tensor offsets, Tensor dx, LinearInput dy,
                      LinearInput x, Tensor dgate_scale);
