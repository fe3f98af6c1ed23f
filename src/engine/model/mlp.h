// The SwiGLU MLP of dense layers and shared experts: down(silu(gate(x)) * up(x)).
#pragma once

#include "engine/model/linear.h"

typedef struct {
    Param *gate_up, *down;
    int64_t width; // on this rank
} Mlp;

typedef struct {
    Tensor gate_up; // [T, 2 * width]; the activation is cheaper to redo than to keep
} MlpSaved;

// Tensor ranks divide a dense MLP. Each has all of a shared expert, which can then run while the
// tokens travel.
Mlp mlp_declare_dense(Scope scope, int64_t hidden, int64_t width);

// With `experts` above 0, the weights of that many MLPs; else those of a shared expert.
Mlp mlp_declare_experts(Scope scope, int64_t hidden, int64_t width, int64_t experts);

// out = residual + MLP(x)
MlpSaved mlp_forward(const Pass *pass, const Mlp *mlp, Tensor out, Tensor x, Tensor residual);
void mlp_backward(const Pass *pass, const Mlp *mlp, const MlpSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x);
