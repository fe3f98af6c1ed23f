// y = W x, for one matrix or for each row's expert. The products' precision is decided here.
#pragma once

#include "model/params.h"
#include "model/pass.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard);

// out = addend + x W^T. The addend is optional.
void linear_forward(const Pass *pass, const Param *weight, Tensor out, Tensor x, Tensor addend);

// dx = addend + dy W. Without dx, only the weight gets its gradient.
void linear_backward(const Pass *pass, Param *weight, Tensor dx, Tensor dy, Tensor x,
                     Tensor addend);

// Rows in expert order: those of `values`, or those of them that `index` lists.
typedef struct {
    Tensor values, index;
} ExpertRows;

void experts_forward(const Pass *pass, const Param *weights, Tensor offsets, Tensor out,
                     ExpertRows x);
void experts_backward(const Pass *pass, Param *weights, Tensor offsets, Tensor dx, ExpertRows dy,
                      ExpertRows x);
