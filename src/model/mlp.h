// The SwiGLU MLP of dense layers and shared experts: down(silu(gate(x)) * up(x)).
#pragma once

#include "model/linear.h"

typedef struct {
    Param *gate_up, *down;
    int64_t width;
} Mlp;

typedef struct {
    Tensor gate_up; // [T, 2 * width]; the activation is cheaper to redo than to keep
} MlpSaved;

// With `experts` above 0, the weights of that many MLPs.
Mlp mlp_declare(Scope scope, int64_t hidden, int64_t width, int64_t experts);

// out = residual + MLP(x)
MlpSaved mlp_forward(const Pass *pass, const Mlp *mlp, Tensor out, Tensor x, Tensor residual);
void mlp_backward(const Pass *pass, const Mlp *mlp, const MlpSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x);
