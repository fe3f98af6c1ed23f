#include "ops/cases.h"

enum {
    TRANSPOSE_A = 1,
    TRANSPOSE_B = 2,
    F32_OUT = 4,
    ADDEND = 8,
    IN_PLACE = 16,
    F32_B = 32,
    GATHER_A = 64,
    GATHER_B = 128,
    MXFP8 = 256 // in the BF16 run
};

// A [rows, cols] matrix for each of `batch` items, side by side like heads.
static Tensor items(Trial *t, Dtype dtype, int64_t rows, int64_t cols, int64_t batch,
                    bool transpose) {
    return normal(t, dtype, transpose ? cols : rows, (transpose ? rows : cols) * batch, PADDED, 1);
}

static bool quantises(const Trial *t, int64_t flags) {
    return flags & MXFP8 && t->dtype == DTYPE_BF16;
}

// m, n, depth, flags, batch
static void matmul(Trial *t, const int64_t *n) {
    const int64_t flags = n[3], batch = max_i64(n[4], 1);
    MatmulArgs args = {.transpose_a = flags & TRANSPOSE_A,
                       .transpose_b = flags & TRANSPOSE_B,
                       .batch = n[4],
                       .mxfp8 = {quantises(t, flags), quantises(t, flags)}};
    const Tensor a = items(t, t->dtype, n[0], n[2], batch, args.transpose_a);
    const Tensor b =
        items(t, flags & F32_B ? DTYPE_F32 : t->dtype, n[2], n[1], batch, args.transpose_b);
    const Dtype out_type = flags & F32_OUT ? DTYPE_F32 : t->dtype;
    const Tensor out = result(t, flags & IN_PLACE ? items(t, out_type, n[0], n[1], batch, false)
                                                  : blank(t, out_type, n[0], n[1] * batch, PADDED));
    args.a = tensor_cols(a, 0, args.a_step = a.cols / batch);
    args.b = tensor_cols(b, 0, args.b_step = b.cols / batch);
    args.out = tensor_cols(out, 0, args.out_step = n[1]);
    if (flags & (ADDEND | IN_PLACE))
        args.addend = flags & IN_PLACE ? args.out : normal(t, t->dtype, n[0], n[1], DENSE, 5);
    op_matmul(&t->device, &args);
}

static Tensor maybe_gathered(Trial *t, int64_t rows, int64_t cols, bool gather, Tensor *index) {
    if (gather)
        *index = integers(t, DTYPE_I32, rows, 1, 0, 36);
    return normal(t, t->dtype, gather ? 37 : rows, cols, PADDED, 1);
}

// experts, rows, outputs, inputs, flags, collapsed, spare rows
static void grouped_matmul(Trial *t, const int64_t *n) {
    GroupedMatmulArgs args = {.transpose = n[4] & TRANSPOSE_B,
                              .mxfp8 = quantises(t, n[4]),
                              .offsets = group_offsets(t, n[0], n[1] - n[6], n[5]),
                              .spare_rows = n[6],
                              .accumulate = n[4] & IN_PLACE};
    args.x = maybe_gathered(t, n[1], n[3], n[4] & GATHER_A, &args.x_rows);
    args.weights =
        normal(t, t->dtype, n[0] * n[args.transpose ? 2 : 3], n[args.transpose ? 3 : 2], DENSE, 1);
    args.out = result(t, n[6] || args.accumulate ? normal(t, t->dtype, n[1], n[2], PADDED, 1)
                                                 : blank(t, t->dtype, n[1], n[2], PADDED));
    op_grouped_matmul(&t->device, &args);
}

// as above
static void grouped_weight_grad(Trial *t, const int64_t *n) {
    GroupedWeightGradArgs args = {.accumulate = n[4] & IN_PLACE,
                                  .mxfp8 = quantises(t, n[4]),
                                  .offsets = group_offsets(t, n[0], n[1] - n[6], n[5]),
                                  .spare_rows = n[6]};
    args.dy = maybe_gathered(t, n[1], n[2], n[4] & GATHER_A, &args.dy_rows);
    args.x = maybe_gathered(t, n[1], n[3], n[4] & GATHER_B, &args.x_rows);
    const Dtype dtype = n[4] & F32_OUT ? DTYPE_F32 : t->dtype;
    args.grad = result(t, args.accumulate ? normal(t, dtype, n[0] * n[2], n[3], DENSE, 1)
                                          : blank(t, dtype, n[0] * n[2], n[3], DENSE));
    op_grouped_weight_grad(&t->device, &args);
}

// A size near one of the drivers' block sizes, or any up to `most`.
static int64_t awkward_size(uint64_t *counter, int64_t most) {
    static const int64_t EDGES[] = {16, 32, 64, 96, 128, 256, 512, 768};
    const int64_t edge = EDGES[draw(counter, 0, COUNT_OF(EDGES) - 1)] + draw(counter, -1, 1);
    return edge <= most ? edge : draw(counter, 1, most);
}

Case random_matmul(uint64_t *counter) {
    Case c = {OP_matmul, matmul};
    const int64_t first = draw(counter, 0, 2);
    for (int64_t i = 0, budget = 1 << 20; i < 3; budget /= c.n[(first + i++) % 3])
        c.n[(first + i) % 3] = awkward_size(counter, min_i64(budget, 1100));
    c.n[3] = draw(counter, 0, 2 * IN_PLACE - 1); // any of the flags up to that
    c.n[3] |= draw(counter, 0, 3) ? 0 : MXFP8;
    return c;
}

const Case PRODUCT_CASES[] = {
    {OP_matmul, matmul, {1, 1, 1, 0}},
    {OP_matmul, matmul, {1, 1, 1, TRANSPOSE_A | TRANSPOSE_B}},
    {OP_matmul, matmul, {24, 64, 64, TRANSPOSE_B}},
    {OP_matmul, matmul, {13, 33, 31, 0}},
    {OP_matmul, matmul, {13, 33, 31, TRANSPOSE_A | ADDEND}},
    {OP_matmul, matmul, {5, 17, 65, TRANSPOSE_B | ADDEND | F32_OUT}},
    {OP_matmul, matmul, {101, 15, 35, TRANSPOSE_A | TRANSPOSE_B | IN_PLACE}},
    {OP_matmul, matmul, {31, 50, 47, TRANSPOSE_B | F32_B | F32_OUT}},
    {OP_matmul, matmul, {31, 50, 47, TRANSPOSE_A | F32_B}},
    {OP_matmul, matmul, {19, 21, 1601, TRANSPOSE_B | IN_PLACE}},
    {OP_matmul, matmul, {19, 21, 1601, TRANSPOSE_A | F32_OUT | IN_PLACE}},
    {OP_matmul, matmul, {1301, 37, 19, TRANSPOSE_B}},
    {OP_matmul, matmul, {9, 1301, 150, ADDEND}},
    {OP_matmul, matmul, {130, 270, 390, TRANSPOSE_B}},
    {OP_matmul, matmul, {27, 11, 5, 0, 3}},
    {OP_matmul, matmul, {11, 35, 29, TRANSPOSE_A | IN_PLACE | F32_OUT, 7}},
    {OP_matmul, matmul, {205, 70, 270, F32_OUT | IN_PLACE}},
    {OP_matmul, matmul, {205, 70, 270, TRANSPOSE_A}},
    {OP_matmul, matmul, {801, 33, 9, TRANSPOSE_A | F32_OUT | IN_PLACE}},
    {OP_matmul, matmul, {1024, 16, 32, TRANSPOSE_A}},
    {OP_matmul, matmul, {1024, 16, 64, TRANSPOSE_A}},
    {OP_matmul, matmul, {37, 35, 811, TRANSPOSE_B | F32_OUT | MXFP8}},
    {OP_matmul, matmul, {37, 35, 811, TRANSPOSE_A | F32_OUT | MXFP8}},

    {OP_grouped_matmul, grouped_matmul, {1, 1, 1, 1, 0}},
    {OP_grouped_matmul, grouped_matmul, {7, 150, 35, 27, TRANSPOSE_B | GATHER_A}},
    {OP_grouped_matmul, grouped_matmul, {64, 70, 32, 64, GATHER_A}},
    {OP_grouped_matmul, grouped_matmul, {4, 40, 9, 803, TRANSPOSE_B}},
    {OP_grouped_matmul, grouped_matmul, {5, 2300, 33, 17, 0, true}},
    {OP_grouped_matmul, grouped_matmul, {7, 150, 35, 70, GATHER_A | MXFP8}},
    {OP_grouped_matmul, grouped_matmul, {7, 150, 35, 27, GATHER_A, false, 60}},
    {OP_grouped_matmul, grouped_matmul, {7, 150, 35, 3, TRANSPOSE_B | IN_PLACE, false, 60}},
    {OP_grouped_matmul, grouped_matmul, {4, 40, 9, 803, IN_PLACE}},
    {OP_grouped_matmul, grouped_matmul, {3, 40, 35, 27, 0, false, 40}},

    {OP_grouped_weight_grad, grouped_weight_grad, {1, 1, 1, 1, F32_OUT}},
    {OP_grouped_weight_grad, grouped_weight_grad, {7, 150, 35, 27, F32_OUT | GATHER_A}},
    {OP_grouped_weight_grad, grouped_weight_grad, {7, 151, 27, 35, F32_OUT | GATHER_B | IN_PLACE}},
    {OP_grouped_weight_grad, grouped_weight_grad, {4, 901, 70, 100, GATHER_A | GATHER_B, true}},
    {OP_grouped_weight_grad, grouped_weight_grad, {5, 600, 130, 150, F32_OUT, true}},
    {OP_grouped_weight_grad, grouped_weight_grad, {7, 250, 35, 27, F32_OUT | GATHER_A | MXFP8}},
    {OP_grouped_weight_grad, grouped_weight_grad, {7, 150, 35, 27, GATHER_B, false, 60}},
    {OP_grouped_weight_grad, grouped_weight_grad, {3, 40, 35, 27, 0, false, 40}},
    {0},
};
