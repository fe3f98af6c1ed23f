// Cases for reductions and optimizer updates. Each function's comment lists what its numbers mean.
#include "engine/backend/ops/cases.h"

// rows, columns, whether to sum the squares
static void reduce(CaseRun *t, const int64_t *n) {
    const Tensor x =
        n[2] ? normal(t, t->dtype, n[0], n[1], DENSE, 1) : integers(t, t->dtype, n[0], n[1], -3, 9);
    op_reduce(&t->device, &(ReduceArgs){result(t, integers(t, DTYPE_F64, 1, 1, 2, 2)), x, n[2]});
}

// experts, largest load
static void balance_bias(CaseRun *t, const int64_t *n) {
    const Tensor load = integers(t, DTYPE_I64, 1, n[0], 0, n[1]);
    op_balance_bias(
        &t->device,
        &(BalanceBiasArgs){result(t, normal(t, DTYPE_F32, 1, n[0], DENSE, 0.01F)), load, 1e-3F});
}

// rows, columns, whether to include y and the divisor
static void blend(CaseRun *t, const int64_t *n) {
    BlendArgs args = {.x = normal(t, t->dtype, n[0], n[1], DENSE, 1), .a = 3, .b = -2};
    args.out = result(t, n[2] ? args.x : blank(t, DTYPE_F32, n[0], n[1], DENSE));
    if (n[2]) {
        args.y = normal(t, DTYPE_F32, n[0], n[1], DENSE, 1);
        args.squares = integers(t, DTYPE_F64, 1, 1, 7, 7);
    }
    op_blend(&t->device, &args);
}

static void column_max(CaseRun *t, const int64_t *n) {
    const Tensor x = normal(t, DTYPE_F32, n[0], n[1], PADDED, 1),
                 token_mask = integers(t, DTYPE_I32, n[0], 1, 0, 1);
    op_column_max(&t->device, &(ColumnMaxArgs){result(t, normal(t, DTYPE_F32, 1, n[1], DENSE, 1)),
                                               x, token_mask});
}

enum { MASTER, REMAINDER, STOCHASTIC };

// rows, columns, how BF16 weights are kept
static StoredWeights stored_weights(CaseRun *t, const int64_t *n, Tensor start) {
    StoredWeights weights = {.value = result(t, blank(t, t->dtype, n[0], n[1], DENSE)), .key = 9};
    if (t->dtype == DTYPE_BF16 && n[2] == MASTER)
        weights.master = result(t, blank(t, DTYPE_F32, n[0], n[1], DENSE));
    if (t->dtype == DTYPE_BF16 && n[2] == REMAINDER)
        weights.remainder = blank(t, DTYPE_I16, n[0], n[1], DENSE);
    weights.stochastic = t->dtype == DTYPE_BF16 && n[2] == STOCHASTIC;
    op_set_weights(&t->device, &(SetWeightsArgs){.weights = weights, .x = start, .factor = 1});
    return weights;
}

// Doubles the weights, and then subtracts twice their initial value. That leaves only what the
// storage format lost, which is zero unless the weights were rounded stochastically.
static void set_weights(CaseRun *t, const int64_t *n) {
    const Tensor start = normal(t, DTYPE_F32, n[0], n[1], DENSE, 1);
    const StoredWeights weights = stored_weights(t, n, start);
    op_set_weights(&t->device, &(SetWeightsArgs){.weights = weights, .keep = 2});
    op_set_weights(&t->device, &(SetWeightsArgs){weights, start, 1, -2});
    op_set_weights(&t->device, &(SetWeightsArgs){weights, normal(t, t->dtype, n[0], n[1], DENSE, 1),
                                                 1, 0x1p-12F});
}

static void adamw(CaseRun *t, const int64_t *n) {
    AdamwArgs args = {.weights = stored_weights(t, n, normal(t, DTYPE_F32, n[0], n[1], DENSE, 1)),
                      .rule = {0.5F, 0.1F, 0.05F, 0.99F, 0.1F, 3, 0.01F}};
    const Dtype narrow = n[2] == MASTER ? DTYPE_F32 : t->dtype;
    args.grad = normal(t, narrow, n[0], n[1], DENSE, 1);
    args.m = result(t, normal(t, narrow, n[0], n[1], DENSE, 1));
    args.v = result(t, integers(t, narrow, n[0], n[1], 0, 3));
    op_adamw(&t->device, &args);
}

const Case UPDATE_CASES[] = {
    {OP_reduce, reduce, {1, 1, true}},
    {OP_reduce, reduce, {701, 331, true}},
    {OP_reduce, reduce, {701, 331, false}},
    {OP_balance_bias, balance_bias, {5, 0}},
    {OP_balance_bias, balance_bias, {67, 1000}},
    {OP_adamw, adamw, {1, 1}},
    {OP_adamw, adamw, {701, 37, MASTER}},
    {OP_adamw, adamw, {701, 37, REMAINDER}},
    {OP_adamw, adamw, {701, 37, STOCHASTIC}},
    {OP_set_weights, set_weights, {1, 1, MASTER}},
    {OP_set_weights, set_weights, {701, 37, REMAINDER}},
    {OP_set_weights, set_weights, {701, 37, STOCHASTIC}},
    {OP_blend, blend, {1, 1}},
    {OP_blend, blend, {701, 37, true}},
    {OP_column_max, column_max, {1, 1}},
    {OP_column_max, column_max, {9, 37}},
    {OP_column_max, column_max, {161, 64}, ON_GPUS},
    {OP_reduce, reduce, {8, 4096, true}, ON_GPUS},
    {OP_reduce, reduce, {4000, 4099, true}, ON_REAL_GPUS},
    {OP_adamw, adamw, {1000, 4099, REMAINDER}, ON_REAL_GPUS},
    {0},
};
