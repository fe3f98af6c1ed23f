#include "ops/cases.h"

// rows, columns, squares
static void reduce(Trial *t, const int64_t *n) {
    const Tensor x =
        n[2] ? normal(t, t->dtype, n[0], n[1], DENSE, 1) : integers(t, t->dtype, n[0], n[1], -3, 9);
    op_reduce(&t->device, &(ReduceArgs){result(t, integers(t, DTYPE_F64, 1, 1, 2, 2)), x, n[2]});
}

// experts, largest load
static void balance_bias(Trial *t, const int64_t *n) {
    const Tensor load = integers(t, DTYPE_I64, 1, n[0], 0, n[1]);
    op_balance_bias(
        &t->device,
        &(BalanceBiasArgs){result(t, normal(t, DTYPE_F32, 1, n[0], DENSE, 0.01F)), load, 1e-3F});
}

// rows, columns
static void adamw(Trial *t, const int64_t *n) {
    AdamwArgs args = {.rule = {0.5F, 0.1F, 0.05F, 0.99F, 0.1F, 3, 0.01F}};
    args.grad = normal(t, DTYPE_F32, n[0], n[1], DENSE, 1);
    args.master = result(t, normal(t, DTYPE_F32, n[0], n[1], DENSE, 1));
    args.m = result(t, normal(t, DTYPE_F32, n[0], n[1], DENSE, 1));
    args.v = result(t, integers(t, DTYPE_F32, n[0], n[1], 0, 3));
    if (t->dtype == DTYPE_BF16)
        args.rounded = result(t, blank(t, DTYPE_BF16, n[0], n[1], DENSE));
    op_adamw(&t->device, &args);
}

const Case UPDATE_CASES[] = {
    {OP_reduce, reduce, {1, 1, true}},
    {OP_reduce, reduce, {701, 331, true}},
    {OP_reduce, reduce, {701, 331, false}},
    {OP_balance_bias, balance_bias, {5, 0}},
    {OP_balance_bias, balance_bias, {67, 1000}},
    {OP_adamw, adamw, {1, 1}},
    {OP_adamw, adamw, {701, 37}},
    {0},
};
