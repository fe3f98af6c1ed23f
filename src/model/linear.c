#include "model/linear.h"

Param *linear_declare(Scope scope, const char *name, int64_t outputs, int64_t inputs,
                      ShardAxis shard) {
    return param_add(scope,
                     (ParamSpec){.parts = {{name, outputs}}, .cols = inputs, .shard = shard});
}

// Only a matrix's own gradient can use an input in 8 bits: an adapter's needs it in full.
static bool keeps_codes(const Param *weight) {
    return weight->mxfp8 && !weight->spec.frozen;
}

Tensor linear_input_rows(const Pass *pass, const Param *weight, const char *name) {
    return keeps_codes(weight) ? scratch_rows(pass, name, weight->cols.count)
                               : cheap_rows(pass, name, weight->cols.count);
}

LinearInput linear_keep(const Pass *pass, const Param *weight, Tensor x) {
    if (!keeps_codes(weight) || pass->selective)
        return plain(x);
    MxTensor mx = {.codes = saved_tensor(pass->device, "input codes", DTYPE_U8, x.rows, x.cols),
                   .down_columns = true};
    mx.scales =
        saved_tensor(pass->device, "input scales", DTYPE_U8, ceil_div(x.rows, MX_BLOCK), x.cols);
    op_quantize(pass->device,
                &(QuantizeArgs){.mx = mx,
                                .x = x,
                                .statistics = product_statistics(pass, weight, OPERAND_INPUT)});
    return (LinearInput){.mx = mx};
}

// It may take scratch memory.
static Factor in_full(const Pass *pass, LinearInput x) {
    Device *device = pass->device;
    if (tensor_present(x.mx.codes)) {
        const Tensor decoded =
            scratch_tensor(device, "decoded input", DTYPE_BF16, x.mx.codes.rows, x.mx.codes.cols);
        op_dequantize(device, &(DequantizeArgs){decoded, x.mx});
        return (Factor){.values = decoded, .quantised = true};
    }
    if (!x.gated)
        return (Factor){x.values, x.index, x.spare_rows};
    const Tensor activation =
        scratch_tensor(device, "mlp activation", x.values.dtype, x.values.rows, x.values.cols / 2);
    const int64_t rows = activation.rows - x.spare_rows;
    op_swiglu(device,
              &(SwigluArgs){tensor_rows(activation, 0, rows), tensor_rows(x.values, 0, rows),
                            tensor_rows(x.gate_scale, 0, rows)});
    return (Factor){.values = activation, .spare_rows = x.spare_rows};
}

// out = addend + x W^T going forward, and addend + x W going back.
static void apply(const Pass *pass, const Param *weight, Tensor offsets, Tensor out,
                  LinearInput input, Tensor addend, bool forward) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Grouping g = {pass, offsets};
    const Factor x = in_full(pass, input);
    product_apply(g, weight, out, x, addend, forward);
    adapters_apply(g, weight, out, x, forward);
    device_release(pass->device, mark);
}

static void add_weight_grad(const Pass *pass, Param *weight, Tensor offsets, LinearInput gradient,
                            LinearInput input) {
    if (weight->spec.frozen && !weight->adapter_count)
        return;
    const ArenaMark mark = scratch_mark(pass->device);
    const Grouping g = {pass, offsets};
    const Factor dy = in_full(pass, gradient);
    Factor x = in_full(pass, input);
    if (!tensor_present(offsets) && x.values.rows < dy.values.rows) {
        x.shifted = x.values.rows / (pass->tensor.sequences * pass->tensor.runs) % MX_BLOCK != 0;
        x.values = tokens_gather(&pass->tensor, "wide input", x.values);
    }
    if (weight->spec.frozen)
        adapters_add_grads(g, weight, dy, x);
    else
        product_add_grad(g, weight, dy, x);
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
