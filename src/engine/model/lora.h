// LoRA: low-rank adapters beside a frozen matrix, one for each of its parts and experts.
//
// Tensor ranks divide the factor that lies along the matrix's divided axis, and each has all of the
// other. Everything here is linear in what a rank has, so the sums that the matrix's own products
// and its replicas need anyway also complete the adapters'.
#pragma once

#include "engine/model/matmul.h"

// Gives an adapter to each part of the parameter that was declared last, if the recipe targets it.
Param *with_adapters(Scope scope, LoraGroup group, Param *weight);

// Adds their share of the matrix's product to `out`.
void adapters_apply(MatmulContext g, const Param *weight, Tensor out, MatmulOperand x,
                    bool forward);
void adapters_add_grads(MatmulContext g, const Param *weight, MatmulOperand dy, MatmulOperand x);

// For a lone matrix that is used other than as a linear layer. The first gives its value with any
// adapter merged in, perhaps in scratch memory. The second takes the gradient of that, and destroys
// it.
Tensor adapter_merged(const Pass *pass, const Param *weight);
void adapter_add_merged_grad(const Pass *pass, const Param *weight, Tensor grad);
