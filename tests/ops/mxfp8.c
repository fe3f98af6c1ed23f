#include "ops/cases.h"

enum { STORED, GATHERED_GROUPS, EQUAL_GROUPS, GATED };

// Magnitudes spread so widely that some underflow. A gate of 32 or more passes exactly.
static Tensor spread_values(Trial *t, int64_t rows, int64_t cols, bool gated) {
    const Tensor x = normal(t, DTYPE_BF16, rows, gated ? 2 * cols : cols, PADDED, 1);
    for (int64_t i = 0; i < tensor_elements(x); i++) {
        uint16_t *value = tensor_at(x, i / x.cols, i % x.cols);
        const bool is_gate = gated && i % x.cols < cols;
        *value =
            bf16_from_f32(is_gate ? (float)draw(&t->counter, 32, 99)
                                  : ldexpf(bf16_to_f32(*value), (int)draw(&t->counter, -20, 0)));
    }
    return x;
}

static MxTensor blank_mx(Trial *t, const int64_t *n) {
    const Tensor codes = blank(t, DTYPE_U8, n[0], n[1], DENSE);
    return (MxTensor){codes,
                      blank(t, DTYPE_U8, n[2] ? ceil_div(n[0], MX_BLOCK) : n[0],
                            n[2] ? n[1] : ceil_div(n[1], MX_BLOCK), DENSE),
                      n[2]};
}

// rows, columns, blocks run down, kind
static void quantize(Trial *t, const int64_t *n) {
    QuantizeArgs args = {.mx.down_columns = n[2],
                         .gated = n[3] == GATED,
                         .x = spread_values(t, n[0], n[1], n[3] == GATED)};
    if (n[3] == STORED) {
        args.mx = blank_mx(t, n);
        result(t, args.mx.codes);
        result(t, args.mx.scales);
    }
    if (n[3] == GATHERED_GROUPS)
        args.x_rows = integers(t, DTYPE_I32, n[0], 1, 0, n[0] - 1);
    if (n[3] == GATED)
        args.gate_scale = integers(t, DTYPE_F32, n[0], 1, 1, 3);
    if (n[3] == GATHERED_GROUPS || n[3] == GATED)
        args.offsets = group_offsets(t, 9, n[0], false);
    args.group_rows = n[3] == EQUAL_GROUPS ? n[0] / 3 : 0;
    args.decoded = result(t, blank(t, DTYPE_BF16, n[0], n[1], DENSE));
    if (t->dtype == DTYPE_F32) { // the op takes only BF16, so the two runs differ in this instead
        args.statistics = integers(t, DTYPE_F64, 1, MX_STATISTICS, 0, 0);
        for (int i = 0; i < MX_STATISTICS; i++)
            result(t, tensor_rows(tensor_reshape(args.statistics, 1), i, 1));
    }
    t->exact = true;
    op_quantize(&t->device, &args);
}

static void dequantize(Trial *t, const int64_t *n) {
    const QuantizeArgs made = {.mx = blank_mx(t, n), .x = spread_values(t, n[0], n[1], false)};
    PREPARE(t, quantize, &made);
    t->exact = true;
    op_dequantize(&t->device,
                  &(DequantizeArgs){result(t, blank(t, DTYPE_BF16, n[0], n[1], PADDED)), made.mx});
}

const Case MXFP8_CASES[] = {
    {OP_quantize, quantize, {1, 1, false, STORED}},
    {OP_quantize, quantize, {70, 101, false, STORED}},
    {OP_quantize, quantize, {70, 101, true, STORED}},
    {OP_quantize, quantize, {300, 21, true, GATHERED_GROUPS}},
    {OP_quantize, quantize, {111, 64, true, EQUAL_GROUPS}},
    {OP_quantize, quantize, {150, 45, false, GATED}},
    {OP_quantize, quantize, {150, 45, true, GATED}},
    {OP_dequantize, dequantize, {1, 1, true}},
    {OP_dequantize, dequantize, {270, 101, false}},
    {OP_dequantize, dequantize, {270, 101, true}},
    {0},
};
