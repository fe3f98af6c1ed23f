// Each op's shape checks, FLOPs and bytes. They are the same for every back end.
#include "engine/backend/op_list.h"

#include "base/util.h"

// Adds up the tensors' sizes. A tensor_broadcast(), whose stride is 0, counts as a single row.
static double total_bytes(const Tensor *tensors, size_t count) {
    double bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += (double)tensor_bytes(
            tensors[i].stride || !tensors[i].rows ? tensors[i] : tensor_rows(tensors[i], 0, 1));
    return bytes;
}

#define BYTES(...) \
    total_bytes((const Tensor[]){__VA_ARGS__}, COUNT_OF(((const Tensor[]){__VA_ARGS__})))

static bool is_float(Tensor t) {
    return tensor_present(t) && (t.dtype == DTYPE_F32 || t.dtype == DTYPE_BF16);
}

static bool is_float_shaped(Tensor t, int64_t rows, int64_t cols) {
    return is_float(t) && t.rows == rows && t.cols == cols;
}

// Whether `t` is a float tensor with the shape of `other`. Their types may differ.
static bool is_like(Tensor t, Tensor other) {
    return is_float_shaped(t, other.rows, other.cols);
}

static bool is_absent_or_like(Tensor t, Tensor other) {
    return !tensor_present(t) || is_like(t, other);
}

// Whether `t` is contiguous, and has this type and shape.
static bool is_array(Tensor t, Dtype dtype, int64_t rows, int64_t cols) {
    return t.dtype == dtype && t.rows == rows && t.cols == cols && tensor_contiguous(t);
}

static bool is_array_like(Tensor t, Tensor other) {
    return is_array(t, other.dtype, other.rows, other.cols);
}

static bool is_absent_or_array(Tensor t, Dtype dtype, int64_t rows, int64_t cols) {
    return !tensor_present(t) || is_array(t, dtype, rows, cols);
}

// Whether `x` is a float tensor of `count` rows, after gathering by the optional index `rows`.
static bool supplies_rows(Tensor x, Tensor rows, int64_t count) {
    return is_float(x) &&
           (tensor_present(rows) ? is_array(rows, DTYPE_I32, count, 1) : x.rows == count);
}

OpCost fill_cost(const FillArgs *a) {
    REQUIRE(is_float(a->out) || a->value == 0);
    return (OpCost){0, BYTES(a->out)};
}

OpCost fill_normal_cost(const FillNormalArgs *a) {
    REQUIRE(is_float(a->out));
    return (OpCost){0, BYTES(a->out)};
}

OpCost convert_cost(const ConvertArgs *a) {
    REQUIRE(is_float(a->x) && is_like(a->out, a->x));
    return (OpCost){0, BYTES(a->out, a->x)};
}

OpCost copy_rows_cost(const CopyRowsArgs *a) {
    const bool scatters = tensor_present(a->to);
    const Tensor moved = scatters ? a->x : a->out, index = scatters ? a->to : a->from;
    REQUIRE(a->out.dtype == a->x.dtype && a->out.cols == a->x.cols);
    REQUIRE(!scatters || !tensor_present(a->from));
    REQUIRE(tensor_present(index) ? is_array(index, DTYPE_I32, moved.rows, 1)
                                  : a->out.rows == a->x.rows);
    return (OpCost){0, BYTES(moved, moved)};
}

OpCost add_parts_cost(const AddPartsArgs *a) {
    REQUIRE(is_float(a->out) && is_absent_or_like(a->addend, a->out));
    REQUIRE(is_float(a->parts) && a->parts.cols == a->out.cols && a->parts.rows % a->out.rows == 0);
    return (OpCost){0, BYTES(a->out, a->parts, a->addend)};
}

OpCost reduce_cost(const ReduceArgs *a) {
    REQUIRE(is_array(a->total, DTYPE_F64, 1, 1) && is_float(a->x) && tensor_contiguous(a->x));
    return (OpCost){0, BYTES(a->x)};
}

static bool are_bf16(Tensor a, Tensor b) {
    return a.dtype == DTYPE_BF16 && b.dtype == DTYPE_BF16;
}

OpCost matmul_cost(const MatmulArgs *a) {
    const int64_t m = a->out.rows, n = a->out.cols, depth = matmul_depth(a);
    REQUIRE(is_float(a->out) && is_absent_or_like(a->addend, a->out));
    REQUIRE(a->transpose_a ? is_float_shaped(a->a, depth, m) : is_float_shaped(a->a, m, depth));
    REQUIRE(a->transpose_b ? is_float_shaped(a->b, n, depth) : is_float_shaped(a->b, depth, n));
    REQUIRE((!a->mxfp8.a || a->a.dtype == DTYPE_BF16) && (!a->mxfp8.b || a->b.dtype == DTYPE_BF16));
    REQUIRE(!a->b_dequantized || a->b.dtype == DTYPE_BF16);
    const double batch = (double)max_i64(a->batch, 1);
    return (OpCost){2 * batch * (double)(m * n) * (double)depth,
                    batch * BYTES(a->out, a->a, a->b, a->addend),
                    are_bf16(a->a, a->b),
                    {max_i64(a->batch, 1), m, n, depth},
                    a->mxfp8.a || a->mxfp8.b};
}

static bool is_same(Tensor t, Tensor other) {
    return t.data == other.data && t.dtype == other.dtype && t.rows == other.rows &&
           t.cols == other.cols && t.stride == other.stride;
}

static double fused_swiglu_bytes(const GroupedMatmulArgs *a, Tensor used) {
    const FusedSwiglu *fused = &a->fused_swiglu;
    const bool backward = tensor_present(fused->backward.dy);
    double bytes = 0;
    if (tensor_present(fused->before.out)) {
        REQUIRE(!tensor_present(a->x_rows) && fused->before.gate_up.dtype == a->x.dtype);
        REQUIRE(is_same(fused->before.out, tensor_rows(a->x, 0, used.rows)));
        bytes += swiglu_cost(&fused->before).bytes;
    }
    if (tensor_present(fused->after.out)) {
        REQUIRE(is_same(fused->after.gate_up, backward ? fused->backward.gate_up : used));
        REQUIRE(!backward || fused->after.scale.data == fused->backward.scale.data);
        REQUIRE(fused->after.out.dtype == used.dtype);
        bytes += swiglu_cost(&fused->after).bytes;
    }
    if (backward) {
        REQUIRE(is_same(fused->backward.dy, used) && fused->backward.gate_up.dtype == used.dtype &&
                fused->backward.dgate_up.dtype == used.dtype);
        bytes += swiglu_backward_cost(&fused->backward).bytes;
    }
    return bytes;
}

OpCost grouped_matmul_cost(const GroupedMatmulArgs *a) {
    const int64_t experts = a->offsets.cols - 1, n = a->out.cols, depth = a->x.cols;
    REQUIRE(is_float(a->out) && is_array(a->offsets, DTYPE_I32, 1, experts + 1));
    REQUIRE(!a->mxfp8 || are_bf16(a->x, a->weights));
    REQUIRE(supplies_rows(a->x, a->x_rows, a->out.rows));
    REQUIRE(a->transpose ? is_float_shaped(a->weights, experts * n, depth)
                         : is_float_shaped(a->weights, experts * depth, n));
    const Tensor used = tensor_rows(a->out, 0, a->out.rows - a->unused_rows);
    const double fused_swiglu = fused_swiglu_bytes(a, used);
    return (OpCost){2 * (double)tensor_elements(used) * (double)depth,
                    (1 + a->accumulate) * BYTES(used) + BYTES(a->x, a->weights) + fused_swiglu,
                    are_bf16(a->x, a->weights),
                    {experts, used.rows / experts, n, depth},
                    a->mxfp8,
                    .fused_swiglu = fused_swiglu};
}

OpCost grouped_weight_grad_cost(const GroupedWeightGradArgs *a) {
    const int64_t experts = a->offsets.cols - 1;
    const int64_t rows = weight_grad_rows(a);
    REQUIRE(is_array(a->offsets, DTYPE_I32, 1, experts + 1));
    REQUIRE(supplies_rows(a->x, a->x_rows, rows) && supplies_rows(a->dy, a->dy_rows, rows));
    REQUIRE(!a->mxfp8 || are_bf16(a->dy, a->x));
    REQUIRE(is_float_shaped(a->grad, experts * a->dy.cols, a->x.cols));
    return (OpCost){2 * (double)(rows - a->unused_rows) * (double)(a->dy.cols * a->x.cols),
                    BYTES(a->dy, a->x) + (1 + a->accumulate) * BYTES(a->grad),
                    are_bf16(a->dy, a->x),
                    {experts, a->dy.cols, a->x.cols, (rows - a->unused_rows) / experts},
                    a->mxfp8};
}

OpCost embed_cost(const EmbedArgs *a) {
    REQUIRE(is_float(a->table) && is_float_shaped(a->out, a->ids.rows, a->table.cols));
    REQUIRE(is_array(a->ids, DTYPE_I32, a->out.rows, 1));
    return (OpCost){0, BYTES(a->out, a->out)};
}

OpCost embed_backward_cost(const EmbedBackwardArgs *a) {
    REQUIRE(is_float(a->grad) && is_float_shaped(a->dy, a->ids.rows, a->grad.cols));
    REQUIRE(is_array(a->ids, DTYPE_I32, a->dy.rows, 1));
    return (OpCost){0, BYTES(a->dy) +
                           2 * (double)(tensor_elements(a->dy) * dtype_size(a->grad.dtype))};
}

static bool is_gain_of(Tensor gain, Tensor x) {
    return is_float(gain) && gain.rows == 1 && x.cols % gain.cols == 0;
}

OpCost norm_cost(const NormArgs *a) {
    REQUIRE(is_float(a->x) && is_like(a->out, a->x) && is_gain_of(a->gain, a->x));
    REQUIRE(is_absent_or_like(a->bias, a->gain));
    return (OpCost){0, BYTES(a->out, a->x)};
}

OpCost norm_backward_cost(const NormBackwardArgs *a) {
    REQUIRE(is_float(a->x) && is_like(a->dx, a->x) && is_like(a->dy, a->x));
    REQUIRE(is_absent_or_like(a->addend, a->x) && is_gain_of(a->gain, a->x));
    REQUIRE(is_absent_or_array(a->dgain, DTYPE_F32, 1, a->gain.cols));
    REQUIRE(is_absent_or_array(a->dbias, DTYPE_F32, 1, a->gain.cols));
    return (OpCost){0, BYTES(a->dx, a->dy, a->x, a->addend)};
}

OpCost rope_table_cost(const RopeTableArgs *a) {
    REQUIRE(is_array(a->out, DTYPE_F32, a->positions.rows, 2 * a->frequencies.cols));
    REQUIRE(is_array(a->positions, DTYPE_I32, a->out.rows, 1));
    REQUIRE(is_array(a->frequencies, DTYPE_F32, 1, a->out.cols / 2));
    return (OpCost){0, BYTES(a->out)};
}

OpCost rope_cost(const RopeArgs *a) {
    REQUIRE(is_float(a->x) && is_like(a->out, a->x) && a->x.rows % a->table.rows == 0);
    REQUIRE(is_array(a->table, DTYPE_F32, a->table.rows, a->table.cols) && a->table.cols % 2 == 0);
    REQUIRE(a->x.cols % rope_row_heads(a) == 0 && a->table.cols <= a->x.cols / rope_row_heads(a));
    return (OpCost){0, BYTES(a->out, a->x, a->table)};
}

OpCost swiglu_cost(const SwigluArgs *a) {
    REQUIRE(is_float(a->out) && is_float_shaped(a->gate_up, a->out.rows, 2 * a->out.cols));
    REQUIRE(is_absent_or_array(a->scale, DTYPE_F32, a->out.rows, 1));
    return (OpCost){0, BYTES(a->out, a->gate_up)};
}

OpCost swiglu_backward_cost(const SwigluBackwardArgs *a) {
    const OpCost forward = swiglu_cost(&(SwigluArgs){a->dy, a->gate_up, a->scale});
    REQUIRE(is_like(a->dgate_up, a->gate_up));
    REQUIRE(!tensor_present(a->scale) || is_array(a->dscale, DTYPE_F32, a->dy.rows, 1));
    return (OpCost){0, forward.bytes + BYTES(a->dgate_up)};
}

OpCost cross_entropy_cost(const CrossEntropyArgs *a) {
    const int64_t tokens = a->logits.rows;
    REQUIRE(a->logits.dtype == DTYPE_F32 && is_absent_or_like(a->dlogits, a->logits));
    REQUIRE(is_array(a->losses, DTYPE_F32, tokens, 1) &&
            is_array(a->targets, DTYPE_I32, tokens, 1));
    return (OpCost){0, BYTES(a->logits, a->dlogits)};
}

OpCost sharded_softmax_cost(const ShardedSoftmaxArgs *a) {
    REQUIRE(a->logits.dtype == DTYPE_F32 && is_array(a->targets, DTYPE_I32, a->logits.rows, 1));
    REQUIRE(is_array(a->totals, DTYPE_F32, a->logits.rows, SHARD_STATISTICS));
    return (OpCost){0, BYTES(a->logits, a->logits)};
}

OpCost sharded_cross_entropy_cost(const ShardedCrossEntropyArgs *a) {
    const Tensor logits = a->part.logits;
    REQUIRE(is_array(a->losses, DTYPE_F32, logits.rows, 1) &&
            is_absent_or_like(a->dlogits, logits));
    REQUIRE(is_array(a->all_totals, DTYPE_F32, a->all_totals.rows, SHARD_STATISTICS) &&
            a->all_totals.rows % logits.rows == 0);
    return (OpCost){0, BYTES(logits, a->dlogits)};
}

static bool is_mx(const MxTensor *mx, int64_t rows, int64_t cols) {
    return is_array(mx->codes, DTYPE_U8, rows, cols) &&
           (mx->colwise ? is_array(mx->scales, DTYPE_U8, ceil_div(rows, MX_BLOCK), cols)
                        : is_array(mx->scales, DTYPE_U8, rows, ceil_div(cols, MX_BLOCK)));
}

OpCost quantize_cost(const QuantizeArgs *a) {
    const int64_t rows = quantized_rows(a), cols = a->x.cols;
    REQUIRE(a->x.dtype == DTYPE_BF16 && supplies_rows(a->x, a->x_rows, rows));
    REQUIRE(is_absent_or_array(a->statistics, DTYPE_F64, 1, MX_STATISTICS));
    REQUIRE(!tensor_present(a->mx.codes) ||
            (is_mx(&a->mx, rows, cols) && !tensor_present(a->offsets) && !a->group_rows));
    REQUIRE(!a->group_rows || rows % a->group_rows == 0);
    return (OpCost){0, BYTES(a->x, a->mx.codes, a->mx.scales)};
}

OpCost dequantize_cost(const DequantizeArgs *a) {
    REQUIRE(a->out.dtype == DTYPE_BF16 && is_mx(&a->mx, a->out.rows, a->out.cols));
    return (OpCost){0, BYTES(a->out, a->mx.codes, a->mx.scales)};
}

static void check_causal_mask(const CausalMask *mask, int64_t queries, int64_t keys) {
    REQUIRE(mask->seq_len > 0 && is_array(mask->starts, DTYPE_I32, queries, 1));
    REQUIRE(queries % causal_mask_queries(mask) == 0 &&
            keys == causal_mask_sequences(mask) * mask->seq_len);
    REQUIRE(mask->run_starts[causal_mask_runs(mask) - 1] + causal_mask_run_len(mask) <=
            mask->seq_len);
    REQUIRE(causal_mask_runs(mask) == 1 ||
            mask->run_starts[0] + mask->run_len <= mask->run_starts[1]);
}

// Counts the query-key pairs of the tokens before `token`, if each attends to at most `top_k` keys.
static double pairs_before(int64_t token, int64_t top_k) {
    const int64_t k = min_i64(top_k, token);
    return (double)k * ((double)token - (double)(k - 1) / 2);
}

// Counts query-key pairs as if each sequence were one document, which overcounts packed documents.
static double causal_pairs(const CausalMask *mask, Tensor selection) {
    const int64_t top_k = tensor_present(selection) ? selection.cols : mask->seq_len;
    double pairs = 0;
    for (int64_t run = 0; run < causal_mask_runs(mask); run++)
        pairs += pairs_before(mask->run_starts[run] + causal_mask_run_len(mask), top_k) -
                 pairs_before(mask->run_starts[run], top_k);
    return (double)causal_mask_sequences(mask) * pairs;
}

static void check_index_inputs(const IndexerTopkArgs *a) {
    const int64_t tokens = a->queries.rows, heads = a->weights.cols;
    REQUIRE(is_float(a->keys) && is_array(a->queries, a->keys.dtype, tokens, heads * a->keys.cols));
    REQUIRE(is_array(a->weights, DTYPE_F32, tokens, heads));
    check_causal_mask(&a->causal_mask, tokens, a->keys.rows);
}

OpCost indexer_topk_cost(const IndexerTopkArgs *a) {
    const int64_t tokens = a->queries.rows, heads = a->weights.cols;
    check_index_inputs(a);
    REQUIRE(is_array(a->selection, DTYPE_I32, tokens, a->selection.cols));
    const double pairs = causal_pairs(&a->causal_mask, (Tensor){0});
    return (OpCost){2 * pairs * (double)(a->queries.cols + heads),
                    BYTES(a->selection, a->queries, a->keys, a->weights),
                    are_bf16(a->queries, a->keys), .scores = pairs * (double)heads,
                    .gathered = pairs * (double)a->keys.cols};
}

OpCost attention_cost(const AttentionArgs *a) {
    const int64_t tokens = a->out.rows, heads = a->logsumexp.cols, rank = a->out.cols / heads;
    REQUIRE(is_float(a->keys) && rank <= a->keys.cols);
    REQUIRE(is_array(a->queries, a->keys.dtype, tokens, heads * a->keys.cols));
    REQUIRE(is_array(a->out, a->keys.dtype, tokens, heads * rank));
    REQUIRE(is_array(a->logsumexp, DTYPE_F32, tokens, heads));
    REQUIRE(is_absent_or_array(a->largest, DTYPE_F32, tokens, heads));
    REQUIRE(is_absent_or_array(a->selection, DTYPE_I32, tokens, a->selection.cols));
    check_causal_mask(&a->causal_mask, tokens, a->keys.rows);
    const double pairs = causal_pairs(&a->causal_mask, a->selection);
    return (OpCost){2 * pairs * (double)(a->queries.cols + a->out.cols),
                    BYTES(a->out, a->queries, a->keys, a->selection), are_bf16(a->queries, a->keys),
                    .scores = pairs * (double)heads, .gathered = pairs * (double)a->keys.cols};
}

static OpCost backward_cost(OpCost forward, double more_bytes) {
    forward.flops *= 2;
    forward.masked *= 2;
    forward.bytes += more_bytes;
    return forward;
}

OpCost attention_backward_cost(const AttentionBackwardArgs *a) {
    const AttentionArgs *f = &a->forward;
    const OpCost forward = attention_cost(f);
    REQUIRE(is_array_like(a->dqueries, f->queries) && is_array_like(a->dout, f->out));
    REQUIRE(is_array(a->dkeys, DTYPE_F32, f->keys.rows, f->keys.cols));
    return backward_cost(forward, BYTES(a->dqueries, a->dkeys, a->dout));
}

// Whether `t` is a valid [S, cols] view of the first KV head, with a row stride that leaves room
// for the other KV heads after it.
static bool is_first_kv_head(Tensor t, const FlashAttentionArgs *a, int64_t cols) {
    return t.dtype == a->out.dtype && is_float_shaped(t, a->keys.rows, cols) &&
           (a->kv_heads == 1 ||
            (a->kv_step >= cols && (a->kv_heads - 1) * a->kv_step + cols <= t.stride));
}

OpCost flash_attention_cost(const FlashAttentionArgs *a) {
    const int64_t tokens = a->out.rows, heads = a->logsumexp.cols, shared = a->shared_keys.cols;
    const Dtype dtype = a->out.dtype;
    REQUIRE(a->kv_heads > 0 && heads % a->kv_heads == 0 && a->keys.cols > 0);
    REQUIRE(is_first_kv_head(a->keys, a, a->keys.cols) &&
            is_first_kv_head(a->values, a, a->values.cols));
    REQUIRE(tensor_present(a->shared_keys)
                ? a->shared_keys.dtype == dtype && a->shared_keys.rows == a->keys.rows
                : shared == 0);
    REQUIRE(is_array(a->queries, dtype, tokens, heads * (a->keys.cols + shared)));
    REQUIRE(is_array(a->out, dtype, tokens, heads * a->values.cols));
    REQUIRE(is_array(a->logsumexp, DTYPE_F32, tokens, heads));
    REQUIRE(is_absent_or_array(a->largest, DTYPE_F32, tokens, heads));
    REQUIRE(is_absent_or_array(a->selection, DTYPE_I32, tokens, a->selection.cols));
    check_causal_mask(&a->causal_mask, tokens, a->keys.rows);
    const double visible = causal_pairs(&a->causal_mask, (Tensor){0}),
                 selected = causal_pairs(&a->causal_mask, a->selection),
                 flops_per_pair = 2 * (double)(a->queries.cols + a->out.cols);
    return (OpCost){selected * flops_per_pair,
                    BYTES(a->out, a->queries, a->shared_keys, a->selection) +
                        (double)a->kv_heads * BYTES(a->keys, a->values),
                    dtype == DTYPE_BF16, .masked = (visible - selected) * flops_per_pair,
                    .scores = visible * (double)heads};
}

OpCost flash_backward_cost(const FlashBackwardArgs *a) {
    const FlashAttentionArgs *f = &a->forward;
    const OpCost forward = flash_attention_cost(f);
    REQUIRE(is_array_like(a->dqueries, f->queries) && is_array_like(a->dout, f->out));
    REQUIRE(is_first_kv_head(a->dkeys, f, f->keys.cols) &&
            is_first_kv_head(a->dvalues, f, f->values.cols));
    REQUIRE(tensor_present(f->shared_keys)
                ? a->dshared_keys.dtype == DTYPE_F32 && is_like(a->dshared_keys, f->shared_keys)
                : !tensor_present(a->dshared_keys));
    return backward_cost(forward, BYTES(a->dqueries, a->dshared_keys, a->dout) +
                                      (double)f->kv_heads * BYTES(a->dkeys, a->dvalues));
}

OpCost index_loss_cost(const IndexLossArgs *a) {
    const IndexerTopkArgs *index = &a->index;
    const int64_t tokens = index->queries.rows;
    check_index_inputs(index);
    const OpCost attention = attention_cost(&a->attention);
    REQUIRE(a->attention.out.rows == tokens);
    REQUIRE(is_array(a->losses, DTYPE_F32, tokens, 1) &&
            is_array(a->token_mask, DTYPE_I32, tokens, 1));
    REQUIRE(is_array(a->dqueries, index->queries.dtype, tokens, index->queries.cols));
    REQUIRE(is_array(a->dkeys, DTYPE_F32, index->keys.rows, index->keys.cols));
    REQUIRE(is_array(a->dweights, DTYPE_F32, tokens, index->weights.cols));
    const double pairs = causal_pairs(&a->attention.causal_mask, a->attention.selection);
    const int64_t per_pair =
        a->attention.queries.cols + 2 * (index->queries.cols + index->weights.cols);
    return (OpCost){2 * pairs * (double)per_pair,
                    BYTES(a->attention.queries, a->attention.keys, a->dqueries, a->dkeys,
                          index->queries, index->keys),
                    are_bf16(index->queries, index->keys), .scores = attention.scores,
                    .gathered = attention.gathered};
}

OpCost route_cost(const RouteArgs *a) {
    const int64_t tokens = a->logits.rows, experts = a->logits.cols, chosen = a->experts.cols;
    REQUIRE(is_array(a->logits, DTYPE_F32, tokens, experts));
    REQUIRE(is_absent_or_array(a->bias, DTYPE_F32, 1, experts));
    REQUIRE(is_array(a->experts, DTYPE_I32, tokens, chosen) &&
            is_array(a->slots, DTYPE_I32, tokens, chosen));
    REQUIRE(is_array(a->slot_tokens, DTYPE_I32, tokens * chosen, 1));
    REQUIRE(is_array(a->slot_weights, DTYPE_F32, tokens * chosen, 1));
    REQUIRE(is_array(a->offsets, DTYPE_I32, 1, experts + 1));
    REQUIRE(experts % a->rule.groups == 0 &&
            chosen <= experts / a->rule.groups * a->rule.kept_groups);
    return (OpCost){0, BYTES(a->logits, a->experts, a->slots, a->slot_tokens, a->slot_weights)};
}

OpCost route_backward_cost(const RouteBackwardArgs *a) {
    const RouteArgs *f = &a->forward;
    REQUIRE(is_array(a->dlogits, DTYPE_F32, f->logits.rows, f->logits.cols));
    REQUIRE(is_array(a->dslot_weights, DTYPE_F32, f->slot_weights.rows, 1));
    REQUIRE(is_array(a->load, DTYPE_I64, 1, f->logits.cols));
    REQUIRE(is_array(a->token_mask, DTYPE_I32, f->logits.rows, 1));
    return (OpCost){0, route_cost(f).bytes + BYTES(a->dlogits)};
}

OpCost topk_indices_cost(const TopkIndicesArgs *a) {
    REQUIRE(is_array(a->logits, DTYPE_F32, a->experts.rows, a->logits.cols));
    REQUIRE(is_array(a->experts, DTYPE_I32, a->logits.rows, a->experts.cols) &&
            a->experts.cols <= a->logits.cols);
    return (OpCost){0, BYTES(a->logits, a->experts)};
}

OpCost balance_loss_cost(const BalanceLossArgs *a) {
    const Tensor logits = a->forward.logits;
    REQUIRE(is_array(a->total, DTYPE_F64, 1, 1) &&
            is_array(a->dlogits, DTYPE_F32, logits.rows, logits.cols));
    REQUIRE(is_array(a->starts, DTYPE_I32, logits.rows, 1) &&
            is_array(a->token_mask, DTYPE_I32, logits.rows, 1));
    REQUIRE(is_array(a->all_starts, DTYPE_I32, a->all_topk_indices.rows, 1) &&
            is_array(a->all_topk_indices, DTYPE_I32, a->all_starts.rows, a->forward.experts.cols));
    return (OpCost){0, BYTES(logits, a->dlogits, a->dlogits)};
}

OpCost sort_choices_cost(const SortChoicesArgs *a) {
    const Tensor experts = a->experts;
    REQUIRE(is_array(experts, DTYPE_I32, experts.rows, experts.cols) && a->experts_per_bucket > 0);
    REQUIRE(is_array(a->offsets, DTYPE_I32, 1, a->offsets.cols));
    REQUIRE(!tensor_present(a->slots) || (is_array_like(a->slots, experts) &&
                                          is_array(a->slot_rows, DTYPE_I32, a->slot_rows.rows, 1) &&
                                          is_array_like(a->slot_choices, a->slot_rows)));
    return (OpCost){0, BYTES(experts, a->slots, a->slot_rows, a->slot_choices)};
}

OpCost combine_cost(const CombineArgs *a) {
    REQUIRE(is_float(a->out) && is_absent_or_like(a->addend, a->out));
    REQUIRE(is_array(a->slots, DTYPE_I32, a->out.rows, a->slots.cols));
    REQUIRE(is_float(a->rows) && a->rows.cols == a->out.cols);
    return (OpCost){0, BYTES(a->out, a->rows, a->addend)};
}

OpCost balance_bias_cost(const BalanceBiasArgs *a) {
    REQUIRE(is_array(a->bias, DTYPE_F32, 1, a->load.cols) &&
            is_array(a->load, DTYPE_I64, 1, a->bias.cols));
    return (OpCost){0, BYTES(a->bias, a->bias, a->load)};
}

static bool is_flat_like(Tensor t, Tensor other) {
    return is_like(t, other) && tensor_contiguous(t);
}

OpCost blend_cost(const BlendArgs *a) {
    REQUIRE(is_flat_like(a->out, a->x) && is_flat_like(a->x, a->out) &&
            (!tensor_present(a->y) || is_flat_like(a->y, a->x)));
    REQUIRE(is_absent_or_array(a->squares, DTYPE_F64, 1, 1));
    return (OpCost){0, BYTES(a->out, a->x, a->y)};
}

OpCost column_max_cost(const ColumnMaxArgs *a) {
    REQUIRE(a->x.dtype == DTYPE_F32 && is_array(a->out, DTYPE_F32, 1, a->x.cols) &&
            is_array(a->token_mask, DTYPE_I32, a->x.rows, 1));
    return (OpCost){0, BYTES(a->x)};
}

OpCost column_sum_cost(const ColumnSumArgs *a) {
    REQUIRE(is_float(a->x) && is_array(a->out, DTYPE_F32, 1, a->x.cols));
    return (OpCost){0, BYTES(a->x)};
}

// The memory traffic of updating the weights. With a master copy, `value` is written but not read.
static double stored_bytes(const StoredWeights *w) {
    const Tensor value = w->value;
    const bool has_master = tensor_present(w->master), has_remainder = tensor_present(w->remainder);
    // BF16 weights may use one of the three storage options, and F32 weights may use none.
    REQUIRE(is_flat_like(value, value) &&
            has_master + has_remainder + w->stochastic <= (value.dtype == DTYPE_BF16));
    REQUIRE(is_absent_or_array(w->master, DTYPE_F32, value.rows, value.cols));
    REQUIRE(is_absent_or_array(w->remainder, DTYPE_I16, value.rows, value.cols));
    return 2 * BYTES(w->master, w->remainder) + (has_master ? 1 : 2) * BYTES(value);
}

OpCost set_weights_cost(const SetWeightsArgs *a) {
    REQUIRE(!tensor_present(a->x) || is_flat_like(a->x, a->weights.value));
    return (OpCost){0, stored_bytes(&a->weights) + BYTES(a->x)};
}

OpCost adamw_cost(const AdamwArgs *a) {
    const Tensor value = a->weights.value;
    REQUIRE(is_flat_like(a->m, value) && is_flat_like(a->v, value) && is_flat_like(a->grad, value));
    return (OpCost){0, stored_bytes(&a->weights) + 2 * BYTES(a->m, a->v) + BYTES(a->grad)};
}
