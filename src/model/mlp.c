#include "model/mlp.h"

Mlp mlp_declare(Scope scope, int64_t hidden, int64_t width, int64_t experts) {
    Mlp mlp = {.width = width};
    mlp.gate_up = param_add(
        scope, (ParamSpec){.parts = {{"gate_proj.weight", width}, {"up_proj.weight", width}},
                           .cols = hidden,
                           .experts = experts,
                           .shard = experts ? SHARD_EXPERTS : SHARD_ROWS});
    mlp.down = param_add(scope, (ParamSpec){.parts = {{"down_proj.weight", hidden}},
                                            .cols = width,
                                            .experts = experts,
                                            .shard = experts ? SHARD_EXPERTS : SHARD_COLS});
    return mlp;
}

MlpSaved mlp_forward(const Pass *pass, const Mlp *mlp, Tensor out, Tensor x, Tensor residual) {
    const MlpSaved saved = {saved_rows(pass, "mlp gate and up", 2 * mlp->width)};
    linear_forward(pass, mlp->gate_up, saved.gate_up, plain(x), (Tensor){0});
    linear_forward(pass, mlp->down, out, (LinearInput){.values = saved.gate_up, .gated = true},
                   residual);
    return saved;
}

void mlp_backward(const Pass *pass, const Mlp *mlp, const MlpSaved *saved, Tensor dx, Tensor dy,
                  LinearInput x) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor dactivation = scratch_rows(pass, "mlp activation gradient", mlp->width),
                 dgate_up = saved->gate_up;
    linear_backward(pass, mlp->down, dactivation, dy,
                    (LinearInput){.values = saved->gate_up, .gated = true}, (Tensor){0});
    op_swiglu_backward(
        pass->device,
        &(SwigluBackwardArgs){.dgate_up = dgate_up, .dy = dactivation, .gate_up = saved->gate_up});
    device_release(pass->device, mark);
    linear_backward(pass, mlp->gate_up, dx, dgate_up, x, (Tensor){0});
}
