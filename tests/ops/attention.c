#include "ops/cases.h"

// Every case here starts with sequences, seq_len, top-k, the mean document length (0 for unpacked).

static Tensor document_starts(Trial *t, const int64_t *n) {
    const Tensor tensor = blank(t, DTYPE_I32, n[0] * n[1], 1, DENSE);
    int32_t *starts = allocate((size_t)tensor.rows, sizeof *starts);
    for (int32_t i = 0; i < tensor.rows; i++)
        starts[i] = i % n[1] == 0 || (n[3] && draw(&t->counter, 1, n[3]) == 1) ? i : starts[i - 1];
    device_write(&t->device, tensor, starts);
    free(starts);
    return tensor;
}

// Whole numbers make every score exact, so selections must match to the last tie.
static IndexSelectArgs index_inputs(Trial *t, const int64_t *n, int64_t heads, int64_t width,
                                    int64_t range) {
    const int64_t tokens = n[0] * n[1];
    IndexSelectArgs args = {.starts = document_starts(t, n), .seq_len = n[1]};
    args.queries = integers(t, t->dtype, tokens, heads * width, -range, range);
    args.keys = integers(t, t->dtype, tokens, width, -range, range);
    args.weights = integers(t, DTYPE_F32, tokens, heads, -range, range);
    args.selection = blank(t, DTYPE_I32, tokens, n[2], DENSE);
    return args;
}

// heads, width, range of the values
static void index_select(Trial *t, const int64_t *n) {
    const IndexSelectArgs args = index_inputs(t, n, n[4], n[5], n[6]);
    result(t, args.selection);
    op_index_select(&t->device, &args);
}

// heads, rank, rotary width, sharpness
static SparseAttentionArgs attention_inputs(Trial *t, const int64_t *n) {
    const IndexSelectArgs index = index_inputs(t, n, 2, 4, 9);
    PREPARE(t, index_select, &index);
    const int64_t tokens = n[0] * n[1], heads = n[4], width = n[5] + n[6];
    SparseAttentionArgs args = {
        .selection = index.selection, .seq_len = n[1], .scale = (float)n[7] / sqrtf((float)width)};
    args.queries = normal(t, t->dtype, tokens, heads * width, DENSE, 1);
    args.keys = normal(t, t->dtype, tokens, width, PADDED, 1);
    args.out = blank(t, t->dtype, tokens, heads * n[5], DENSE);
    args.logsumexp = blank(t, DTYPE_F32, tokens, heads, DENSE);
    t->rounds_inside = true;
    return args;
}

static void sparse_attention(Trial *t, const int64_t *n) {
    const SparseAttentionArgs args = attention_inputs(t, n);
    result(t, args.out);
    result(t, args.logsumexp);
    op_sparse_attention(&t->device, &args);
}

static void sparse_attention_backward(Trial *t, const int64_t *n) {
    SparseAttentionBackwardArgs args = {.forward = attention_inputs(t, n)};
    const SparseAttentionArgs *f = &args.forward;
    PREPARE(t, sparse_attention, f);
    args.dout = normal(t, t->dtype, f->out.rows, f->out.cols, DENSE, 1);
    args.dqueries = result(t, blank(t, t->dtype, f->queries.rows, f->queries.cols, DENSE));
    args.dkeys = result(t, blank(t, DTYPE_F32, f->keys.rows, f->keys.cols, DENSE));
    op_sparse_attention_backward(&t->device, &args);
}

#define ATTENTION(...)                                             \
    {OP_sparse_attention, sparse_attention, {__VA_ARGS__}}, {      \
        OP_sparse_attention_backward, sparse_attention_backward, { \
            __VA_ARGS__                                            \
        }                                                          \
    }

const Case ATTENTION_CASES[] = {
    {OP_index_select, index_select, {1, 1, 1, 0, 1, 2, 3}},
    {OP_index_select, index_select, {2, 9, 9, 0, 2, 4, 3}},
    {OP_index_select, index_select, {3, 61, 1, 0, 3, 5, 9}},
    {OP_index_select, index_select, {2, 61, 17, 0, 1, 2, 1}},
    {OP_index_select, index_select, {1, 40, 8, 0, 2, 4, 0}},
    {OP_index_select, index_select, {2, 150, 11, 25, 5, 33, 9}},
    {OP_index_select, index_select, {1, 531, 64, 0, 4, 8, 20}},
    {OP_index_select, index_select, {1, 30, 7, 0, 200, 7, 3}},

    ATTENTION(1, 2, 2, 0, 1, 1, 2, 1),
    ATTENTION(2, 37, 9, 0, 3, 11, 6, 1),
    ATTENTION(2, 110, 40, 30, 8, 32, 16, 1),
    ATTENTION(1, 45, 45, 0, 20, 19, 2, 10),
    ATTENTION(1, 12, 7, 0, 70, 13, 4, 1),
    ATTENTION(1, 10, 6, 0, 2, 801, 8, 1),
    ATTENTION(1, 420, 401, 0, 1, 3, 2, 1),
    {0},
};
