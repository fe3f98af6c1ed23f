#include "engine/backend/ref/attending.h"

// One head's columns of each tensor, or of its gradient.
typedef struct {
    Tensor query_nope, query_shared, keys, values, out;
} HeadViews;

static HeadViews head_of(const ExpandedAttentionArgs *a, int64_t head, Tensor queries,
                         Tensor keys_values, Tensor out) {
    const int64_t heads = a->logsumexp.cols, width = queries.cols / heads;
    const int64_t nope = width - a->shared_keys.cols, value = out.cols / heads;
    return (HeadViews){tensor_cols(queries, head * width, nope),
                       tensor_cols(queries, head * width + nope, width - nope),
                       tensor_cols(keys_values, head * (nope + value), nope),
                       tensor_cols(keys_values, head * (nope + value) + nope, value),
                       tensor_cols(out, head * value, value)};
}

// Fills in token t's row of `weights`, which has a column for each token of the sequence and 0
// where it does not attend. Returns the logsumexp.
static double attend(const ExpandedAttentionArgs *a, const HeadViews *h, int64_t t, double *weights,
                     double *temporary) {
    const int64_t count = count_keys(a->selection, &a->causal_mask, t);
    for (int64_t i = 0; i < count; i++) {
        const int64_t key = key_at(a->selection, &a->causal_mask, t, i);
        temporary[i] =
            a->scale * (dot(h->query_nope, t, h->keys, key, h->keys.cols) +
                        dot(h->query_shared, t, a->shared_keys, key, a->shared_keys.cols));
    }
    const double logsumexp = softmax(temporary, count);
    memset(weights, 0, (size_t)a->causal_mask.seq_len * sizeof *weights);
    for (int64_t i = 0; i < count; i++)
        weights[key_at(a->selection, &a->causal_mask, t, i) % a->causal_mask.seq_len] =
            temporary[i];
    return logsumexp;
}

// One sequence: its queries' rows, and its keys'. Weights are [queries, keys].
typedef struct {
    Range queries, keys;
} SequenceRanges;

static SequenceRanges sequence_at(const CausalMask *causal_mask, int64_t index) {
    return (SequenceRanges){
        {index * causal_mask_queries(causal_mask), causal_mask_queries(causal_mask)},
        {index * causal_mask->seq_len, causal_mask->seq_len}};
}

// out = weights * x. Transposed, it gives the keys' gradients.
static void apply_weights(Tensor out, const double *weights, bool transposed, Tensor x,
                          SequenceRanges s, bool accumulates) {
    const Range rows = transposed ? s.keys : s.queries, summed = transposed ? s.queries : s.keys;
    for (int64_t i = 0; i < rows.count; i++) {
        for (int64_t col = 0; col < out.cols; col++) {
            double sum = accumulates ? get(out, rows.first + i, col) : 0;
            for (int64_t j = 0; j < summed.count; j++) {
                const double weight =
                    weights[transposed ? j * s.keys.count + i : i * s.keys.count + j];
                sum += weight == 0 ? 0 : weight * get(x, summed.first + j, col);
            }
            set(out, rows.first + i, col, sum);
        }
    }
}

static double *take_rows(const ExpandedAttentionArgs *a, int64_t rows, Workspace *workspace) {
    return workspace_take(workspace, rows * a->causal_mask.seq_len * (int64_t)sizeof(double));
}

void ref_expanded_attention_size(const Backend *backend, const ExpandedAttentionArgs *a,
                                 Workspace *workspace) {
    take_rows(a, a->causal_mask.seq_len + 1, workspace);
}

void ref_expanded_attention(const Backend *backend, const ExpandedAttentionArgs *a,
                            Workspace *workspace) {
    const int64_t length = a->causal_mask.seq_len;
    double *p = take_rows(a, length + 1, workspace);
    for (int64_t index = 0; index < causal_mask_sequences(&a->causal_mask); index++) {
        const SequenceRanges s = sequence_at(&a->causal_mask, index);
        const int64_t first = s.queries.first;
        for (int64_t head = 0; head < a->logsumexp.cols; head++) {
            const HeadViews h = head_of(a, head, a->queries, a->keys_values, a->out);
            for (int64_t i = 0; i < s.queries.count; i++) {
                const double logsumexp =
                    attend(a, &h, first + i, p + i * length, p + length * length);
                double largest = 0;
                for (int64_t j = 0; j < length; j++)
                    largest = fmax(largest, p[i * length + j]);
                set(a->logsumexp, first + i, head, logsumexp);
                if (tensor_present(a->largest))
                    set(a->largest, first + i, head, logsumexp + log(largest));
            }
            apply_weights(h.out, p, false, h.values, s, false);
        }
    }
}

void ref_expanded_backward_size(const Backend *backend, const ExpandedBackwardArgs *a,
                                Workspace *workspace) {
    take_rows(&a->forward, 2 * a->forward.causal_mask.seq_len, workspace);
}

void ref_expanded_backward(const Backend *backend, const ExpandedBackwardArgs *a,
                           Workspace *workspace) {
    const ExpandedAttentionArgs *f = &a->forward;
    const int64_t length = f->causal_mask.seq_len;
    double *all_p = take_rows(f, 2 * length, workspace), *all_dlogits = all_p + length * length;
    for (int64_t index = 0; index < causal_mask_sequences(&f->causal_mask); index++) {
        const SequenceRanges s = sequence_at(&f->causal_mask, index);
        const int64_t first = s.queries.first;
        for (int64_t head = 0; head < f->logsumexp.cols; head++) {
            const HeadViews h = head_of(f, head, f->queries, f->keys_values, f->out);
            const HeadViews d = head_of(f, head, a->dqueries, a->dkeys_values, a->dout);
            for (int64_t i = 0; i < s.queries.count; i++) {
                double *p = all_p + i * length, *dlogits = all_dlogits + i * length;
                attend(f, &h, first + i, p, dlogits);
                const double mean = dot(d.out, first + i, h.out, first + i, h.out.cols);
                for (int64_t j = 0; j < length; j++)
                    dlogits[j] =
                        p[j] == 0
                            ? 0
                            : f->scale * p[j] *
                                  (dot(d.out, first + i, h.values, s.keys.first + j, h.out.cols) -
                                   mean);
            }
            apply_weights(d.query_nope, all_dlogits, false, h.keys, s, false);
            apply_weights(d.query_shared, all_dlogits, false, f->shared_keys, s, false);
            apply_weights(d.keys, all_dlogits, true, h.query_nope, s, false);
            apply_weights(a->dshared_keys, all_dlogits, true, h.query_shared, s, head > 0);
            apply_weights(d.values, all_p, true, d.out, s, false);
        }
    }
}
