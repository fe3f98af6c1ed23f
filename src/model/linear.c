#include "model/linear.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard) {
    return param_add(scope,
                     (ParamSpec){.parts = {{name, outputs}}, .cols = inputs, .shard = shard});
}

static Tensor statistics(const Pass *pass, const Param *weight, LinearOperand operand) {
    return pass->measures ? tensor_rows(weight->numerics, operand, 1) : (Tensor){0};
}

Tensor linear_input_rows(const Pass *pass, const Param *weight, const char *name) {
    return weight->mxfp8 ? scratch_rows(pass, name, weight->cols.count)
                         : cheap_rows(pass, name, weight->cols.count);
}

LinearInput linear_keep(const Pass *pass, const Param *weight, Tensor x) {
    if (!weight->mxfp8 || pass->selective)
        return plain(x);
    MxTensor mx = {.codes = saved_tensor(pass->device, "input codes", DTYPE_U8, x.rows, x.cols),
                   .down_columns = true};
    mx.scales =
        saved_tensor(pass->device, "input scales", DTYPE_U8, ceil_div(x.rows, MX_BLOCK), x.cols);
    op_quantize(
        pass->device,
        &(QuantizeArgs){.mx = mx, .x = x, .statistics = statistics(pass, weight, OPERAND_INPUT)});
    return (LinearInput){.mx = mx};
}

// An input as a product takes it: values and an index, perhaps in scratch memory.
static LinearInput in_full(const Pass *pass, LinearInput x) {
    Device *device = pass->device;
    if (tensor_present(x.mx.codes)) {
        const Tensor decoded =
            scratch_tensor(device, "decoded input", DTYPE_BF16, x.mx.codes.rows, x.mx.codes.cols);
        op_dequantize(device, &(DequantizeArgs){decoded, x.mx});
        return plain(decoded);
    }
    if (!x.gated)
        return x;
    const Tensor activation =
        scratch_tensor(device, "mlp activation", x.values.dtype, x.values.rows, x.values.cols / 2);
    const int64_t rows = activation.rows - x.spare_rows;
    op_swiglu(device,
              &(SwigluArgs){tensor_rows(activation, 0, rows), tensor_rows(x.values, 0, rows),
                            tensor_rows(x.gate_scale, 0, rows)});
    return (LinearInput){.values = activation, .spare_rows = x.spare_rows};
}

typedef enum { SUM_ACROSS, SUM_DOWN } SummedAxis;

// Products quantise their own factors, so a step that reports on that does it once more.
static void measure(const Pass *pass, const Param *weight, LinearOperand operand, LinearInput x,
                    SummedAxis axis, Tensor offsets) {
    if (!weight->mxfp8 || !pass->measures)
        return;
    QuantizeArgs args = {.mx.down_columns = axis == SUM_DOWN,
                         .statistics = statistics(pass, weight, operand),
                         .x = x.values};
    if (operand == OPERAND_WEIGHT) {
        args.group_rows = x.values.rows / weight->experts.count;
    } else {
        args.x_rows = x.index;
        args.offsets = offsets;
    }
    op_quantize(pass->device, &args);
}

// out = addend + x W^T going forward, and addend + x W going back.
static void apply(const Pass *pass, const Param *weight, Tensor offsets, Tensor out, LinearInput x,
                  Tensor addend, bool forward) {
    const ArenaMark mark = scratch_mark(pass->device);
    x = in_full(pass, x);
    measure(pass, weight, forward ? OPERAND_INPUT : OPERAND_GRADIENT, x, SUM_ACROSS, offsets);
    measure(pass, weight, OPERAND_WEIGHT, plain(weight->value), forward ? SUM_ACROSS : SUM_DOWN,
            offsets);
    if (tensor_present(offsets))
        op_grouped_matmul(pass->device, &(GroupedMatmulArgs){.out = out,
                                                             .x = x.values,
                                                             .x_rows = x.index,
                                                             .weights = weight->value,
                                                             .offsets = offsets,
                                                             .transpose = forward,
                                                             .mxfp8 = weight->mxfp8,
                                                             .spare_rows = x.spare_rows});
    else
        op_matmul(pass->device, &(MatmulArgs){.out = out,
                                              .a = x.values,
                                              .b = weight->value,
                                              .transpose_b = forward,
                                              .addend = addend,
                                              .mxfp8 = {weight->mxfp8, weight->mxfp8}});
    device_release(pass->device, mark);
}

static void add_weight_grad(const Pass *pass, Param *weight, Tensor offsets, LinearInput dy,
                            LinearInput x) {
    const ArenaMark mark = scratch_mark(pass->device);
    const bool accumulate = param_grad_accumulates(weight),
               kept_in_mxfp8 = tensor_present(x.mx.codes);
    x = in_full(pass, x);
    if (!tensor_present(offsets) && x.values.rows < dy.values.rows)
        x.values = tokens_gather(&pass->tensor, "wide input", x.values);
    measure(pass, weight, OPERAND_GRADIENT, dy, SUM_DOWN, offsets);
    if (!kept_in_mxfp8)
        measure(pass, weight, OPERAND_INPUT, x, SUM_DOWN, offsets);
    if (tensor_present(offsets))
        op_grouped_weight_grad(pass->device, &(GroupedWeightGradArgs){.grad = weight->grad,
                                                                      .dy = dy.values,
                                                                      .dy_rows = dy.index,
                                                                      .x = x.values,
                                                                      .x_rows = x.index,
                                                                      .offsets = offsets,
                                                                      .accumulate = accumulate,
                                                                      .mxfp8 = weight->mxfp8,
                                                                      .spare_rows = x.spare_rows});
    else
        op_matmul(pass->device,
                  &(MatmulArgs){.out = weight->grad,
                                .a = dy.values,
                                .transpose_a = true,
                                .b = x.values,
                                .addend = accumulate ? weight->grad : (Tensor){0},
                                .mxfp8 = {weight->mxfp8, weight->mxfp8 && !kept_in_mxfp8}});
    device_release(pass->device, mark);
}

static int64_t rows_in(LinearInput x) {
    return tensor_present(x.mx.codes) ? x.mx.codes.rows : x.values.rows;
}

// As apply(), where x may be wide and `out` not.
static void apply_and_sum(const Pass *pass, const Param *weight, Tensor out, LinearInput x,
                          Tensor addend, bool forward) {
    const Tensor none = {0};
    if (rows_in(x) == out.rows) {
        apply(pass, weight, none, out, x, addend, forward);
        return;
    }
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor partial =
        scratch_tensor(pass->device, "partial sums", pass->dtype, rows_in(x), out.cols);
    apply(pass, weight, none, partial, x, none, forward);
    tokens_scatter_sum(&pass->tensor, out, partial, addend);
    device_release(pass->device, mark);
}

void linear_forward(const Pass *pass, const Param *weight, Tensor out, LinearInput x,
                    Tensor addend) {
    const ArenaMark mark = scratch_mark(pass->device);
    if (rows_in(x) < out.rows)
        x.values = tokens_gather(&pass->tensor, "wide input", x.values);
    apply_and_sum(pass, weight, out, x, addend, true);
    device_release(pass->device, mark);
}

void linear_backward(const Pass *pass, Param *weight, Tensor dx, Tensor dy, LinearInput x,
                     Tensor addend) {
    const GradHold hold = grad_hold(weight);
    if (dy.rows < rows_in(x))
        dy = tokens_gather(&pass->tensor, "wide gradients", dy);
    add_weight_grad(pass, weight, (Tensor){0}, plain(dy), x);
    if (tensor_present(dx))
        apply_and_sum(pass, weight, dx, plain(dy), addend, false);
    grad_release(hold); // and the scratch memory with it
}

void experts_forward(const Pass *pass, const Param *weights, Tensor offsets, Tensor out,
                     LinearInput x) {
    apply(pass, weights, offsets, out, x, (Tensor){0}, true);
}

void experts_backward(const Pass *pass, Param *weights, Tensor offsets, Tensor dx, LinearInput dy,
                      LinearInput x) {
    const GradHold hold = grad_hold(weights);
    add_weight_grad(pass, weights, offsets, dy, x);
    apply(pass, weights, offsets, dx, dy, (Tensor){0}, false);
    grad_release(hold);
}
