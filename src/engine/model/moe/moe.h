// Mixture of experts: the router, the routed experts and the shared one. No token is dropped, and
// memory does not depend on where tokens go.
#pragma once

#include "engine/model/mlp.h"

typedef struct {
    Param *router;
    Param *bias;         // steers the choice of experts, without a gradient; NULL if there is none
    Mlp experts, shared; // the second has width 0 if there is none
    Tensor load;         // I64 [1, E]: tokens routed to each expert in this step
} Moe;

// Tokens as they travel: one of these two.
typedef struct {
    Tensor values;
    MxTensor mx;
} DispatchedTokens;

typedef struct {
    RouteArgs route;
    Tensor gate_up; // [slots, 2 * width]
    MlpSaved shared;
    DispatchedTokens received; // from all the expert ranks, unless they are to be dispatched again
} MoeSaved;

Moe moe_declare(Scope scope, const ModelConfig *config);

// out = residual + MoE(x)
MoeSaved moe_forward(const Pass *pass, const Moe *moe, Tensor out, Tensor x, Tensor residual);
void moe_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved, Tensor dx, Tensor dy,
                  Tensor x);
