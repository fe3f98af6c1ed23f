// The experts of a MoE layer whose tokens go to other ranks.
//
// Only the first round of dispatch keeps its activations. Any others use the same buffers, before
// it going forward and after it going back, when their tokens are dispatched and multiplied again.
#pragma once

#include "engine/model/moe/moe.h"

// out = residual + the shared and the routed experts. `saved` comes in with its route.
void dispatched_forward(const Pass *pass, const Moe *moe, MoeSaved *saved, Tensor out, Tensor x,
                        Tensor residual);

void dispatched_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved, Tensor dx,
                         Tensor dslot_weights, Tensor dy, Tensor x);
