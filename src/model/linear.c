#include "model/linear.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard) {
    return param_add(scope,
                     (ParamSpec){.parts = {{name, outputs}}, .cols = inputs, .shard = shard});
}

void linear_forward(const Pass *pass, const Param *weight, Tensor out, Tensor x, Tensor addend) {
    op_matmul(pass->device,
              &(MatmulArgs){
                  .out = out, .a = x, .b = weight->value, .transpose_b = true, .addend = addend});
}

void linear_backward(const Pass *pass, Param *weight, Tensor dx, Tensor dy, Tensor x,
                     Tensor addend) {
    const GradHold hold = grad_hold(weight);
    const Tensor so_far = param_grad_accumulates(weight) ? weight->grad : (Tensor){0};
    op_matmul(
        pass->device,
        &(MatmulArgs){.out = weight->grad, .a = dy, .transpose_a = true, .b = x, .addend = so_far});
    if (tensor_present(dx))
        op_matmul(pass->device,
                  &(MatmulArgs){.out = dx, .a = dy, .b = weight->value, .addend = addend});
    grad_release(hold);
}

void experts_forward(const Pass *pass, const Param *weights, Tensor offsets, Tensor out,
                     ExpertRows x) {
    op_grouped_matmul(pass->device, &(GroupedMatmulArgs){.out = out,
                                                         .x = x.values,
                                                         .x_rows = x.index,
                                                         .weights = weights->value,
                                                         .offsets = offsets,
                                                         .transpose = true});
}

void experts_backward(const Pass *pass, Param *weights, Tensor offsets, Tensor dx, ExpertRows dy,
                      ExpertRows x) {
    const GradHold hold = grad_hold(weights);
    op_grouped_weight_grad(pass->device,
                           &(GroupedWeightGradArgs){.grad = weights->grad,
                                                    .dy = dy.values,
                                                    .dy_rows = dy.index,
                                                    .x = x.values,
                                                    .x_rows = x.index,
                                                    .offsets = offsets,
                                                    .accumulate = param_grad_accumulates(weights)});
    op_grouped_matmul(pass->device, &(GroupedMatmulArgs){.out = dx,
                                                         .x = dy.values,
                                                         .x_rows = dy.index,
                                                         .weights = weights->value,
                                                         .offsets = offsets});
    grad_release(hold);
}
