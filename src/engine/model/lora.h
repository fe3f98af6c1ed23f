// LoRA: low-rank adapters for a frozen matrix, one per expert and part (see ParamSpec).
//
// Tensor parallelism shards whichever of A and B lies along the matrix's sharded axis, and
// replicates the other. Each shard's contribution is a term of a sum, so the existing tensor- and
// data-parallel reductions also sum the adapters' results. LoRA adds no collective.
#pragma once

#include "engine/model/matmul.h"

// Adds adapters to the parts that lora.targets names. `weight` must be the last declared parameter.
Param *with_adapters(Scope scope, LoraGroup group, Param *weight);

// Adds the adapters' term to `out`, for fprop if `forward` and otherwise for dgrad.
void adapters_apply(MatmulContext g, const Param *weight, Tensor out, MatmulOperand x,
                    bool forward);
void adapters_add_grads(MatmulContext g, const Param *weight, MatmulOperand dy, MatmulOperand x);

// These take a one-part matrix that is not used as a linear layer. adapter_merged() returns
// W + scale * B A, possibly in scratch memory. adapter_add_merged_grad() turns that sum's gradient
// into the gradients of A and B, and overwrites `grad`.
Tensor adapter_merged(const Pass *pass, const Param *weight);
void adapter_add_merged_grad(const Pass *pass, const Param *weight, Tensor grad);
