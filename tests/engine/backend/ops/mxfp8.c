// Cases for MXFP8 quantization. The comment on each function lists what its numbers mean.
#include "engine/backend/ops/cases.h"

enum { STORED, GATHERED_GROUPS, EQUAL_GROUPS };

// Returns values whose magnitudes vary so widely that some underflow when they are quantized.
static Tensor spread_values(CaseRun *t, int64_t rows, int64_t cols) {
    const Tensor x = normal(t, DTYPE_BF16, rows, cols, PADDED, 1);
    for (int64_t i = 0; i < tensor_elements(x); i++) {
        uint16_t *value = tensor_at(x, i / x.cols, i % x.cols);
        *value = bf16_from_f32(ldexpf(bf16_to_f32(*value), (int)draw(&t->counter, -20, 0)));
    }
    return x;
}

static MxTensor blank_mx(CaseRun *t, const int64_t *n) {
    const Tensor codes = blank(t, DTYPE_U8, n[0], n[1], DENSE);
    return (MxTensor){codes,
                      blank(t, DTYPE_U8, n[2] ? ceil_div(n[0], MX_BLOCK) : n[0],
                            n[2] ? n[1] : ceil_div(n[1], MX_BLOCK), DENSE),
                      n[2]};
}

// rows, columns, whether scaling is columnwise, the kind of case (see the enum above)
static void quantize(CaseRun *t, const int64_t *n) {
    QuantizeArgs args = {.mx.colwise = n[2], .x = spread_values(t, n[0], n[1])};
    if (n[3] == STORED) {
        args.mx = blank_mx(t, n);
        result(t, args.mx.codes);
        result(t, args.mx.scales);
    }
    if (n[3] == GATHERED_GROUPS) {
        args.x_rows = integers(t, DTYPE_I32, n[0], 1, 0, n[0] - 1);
        args.offsets = group_offsets(t, 9, n[0], false);
    }
    args.group_rows = n[3] == EQUAL_GROUPS ? n[0] / 3 : 0;
    // The op takes only BF16, so the two runs differ instead in whether they gather statistics.
    if (t->dtype == DTYPE_F32 || n[3] != STORED) {
        args.statistics = integers(t, DTYPE_F64, 1, MX_STATISTICS, 0, 0);
        for (int i = 0; i < MX_STATISTICS; i++)
            result(t, tensor_rows(tensor_reshape(args.statistics, 1), i, 1));
    }
    op_quantize(&t->device, &args);
}

// rows, columns, whether scaling is columnwise. Quantizes every BF16 value. One run has the values
// in order, so that those in a block have similar magnitudes. The other run scatters them, so that
// NaN and infinity share blocks with ordinary values.
static void every_value(CaseRun *t, const int64_t *n) {
    const QuantizeArgs args = {.mx = blank_mx(t, n), .x = blank(t, DTYPE_BF16, n[0], n[1], PADDED)};
    for (int64_t i = 0; i < n[0] * n[1]; i++) {
        const float value = bf16_to_f32((uint16_t)(t->dtype == DTYPE_F32 ? i + 1 : i * 37));
        uint16_t *at =
            n[2] ? tensor_at(args.x, i % n[0], i / n[0]) : tensor_at(args.x, i / n[1], i % n[1]);
        *at = bf16_from_f32(value); // makes any NaN quiet, like the NaNs that arithmetic gives
    }
    result(t, args.mx.codes);
    result(t, args.mx.scales);
    op_quantize(&t->device, &args);
}

// rows, columns, whether scaling is columnwise. Multiplying by the identity matrix reveals how the
// matmul rounded each value.
static void rounded_operand(CaseRun *t, const int64_t *n) {
    const bool on_the_left = t->dtype == DTYPE_F32, down = n[2];
    const int64_t depth = n[down ? 0 : 1], lanes = n[down ? 1 : 0];
    const Tensor x = spread_values(t, n[0], n[1]),
                 identity = integers(t, DTYPE_BF16, depth, depth, 0, 0);
    for (int64_t i = 0; i < depth; i++)
        *(uint16_t *)tensor_at(identity, i, i) = bf16_from_f32(1);
    MatmulArgs args = {.a = on_the_left ? x : identity,
                       .b = on_the_left ? identity : x,
                       .transpose_a = on_the_left && down,
                       .transpose_b = !on_the_left && !down,
                       .mxfp8 = {on_the_left, !on_the_left}};
    args.out = result(
        t, blank(t, DTYPE_BF16, on_the_left ? lanes : depth, on_the_left ? depth : lanes, PADDED));
    t->exact = true;
    op_matmul(&t->device, &args);
}

static void dequantize(CaseRun *t, const int64_t *n) {
    const QuantizeArgs made = {.mx = blank_mx(t, n), .x = spread_values(t, n[0], n[1])};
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
    {OP_matmul, rounded_operand, {37, 101, false}},
    {OP_matmul, rounded_operand, {101, 37, true}},
    {OP_matmul, rounded_operand, {33, 450, true}},
    {OP_dequantize, dequantize, {1, 1, true}},
    {OP_dequantize, dequantize, {270, 101, false}},
    {OP_dequantize, dequantize, {270, 101, true}},

    {OP_quantize, every_value, {256, 256, false}, ON_GPUS},
    {OP_quantize, every_value, {256, 256, true}, ON_GPUS},
    {OP_quantize, quantize, {129, 264, false, STORED}, ON_GPUS},
    {OP_quantize, quantize, {161, 136, true, STORED}, ON_GPUS},
    {OP_quantize, quantize, {300, 40, false, GATHERED_GROUPS}, ON_GPUS},
    {OP_quantize, quantize, {399, 24, true, EQUAL_GROUPS}, ON_GPUS},
    {OP_quantize, quantize, {140000, 4, true, STORED}, ON_REAL_GPUS},
    {OP_matmul, rounded_operand, {136, 129, true}, ON_GPUS},
    {OP_dequantize, dequantize, {33, 520, false}, ON_GPUS},
    {OP_dequantize, dequantize, {65, 264, true}, ON_GPUS},
    {0},
};
