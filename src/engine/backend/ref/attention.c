#include "engine/backend/ref/attending.h"

typedef struct {
    double *scores;
    bool *taken;
} TopkBuffers;

static TopkBuffers take_ranking(const IndexerTopkArgs *a, Workspace *workspace) {
    TopkBuffers ranking;
    ranking.scores = workspace_take(workspace, a->keys.rows * (int64_t)sizeof(double));
    ranking.taken = workspace_take(workspace, a->keys.rows);
    return ranking;
}

void ref_indexer_topk_size(const Backend *backend, const IndexerTopkArgs *a, Workspace *workspace) {
    take_ranking(a, workspace);
}

void ref_indexer_topk(const Backend *backend, const IndexerTopkArgs *a, Workspace *workspace) {
    const TopkBuffers ranking = take_ranking(a, workspace);
    const int64_t heads = a->weights.cols, width = a->keys.cols, top_k = a->selection.cols;
    const Tensor queries = tensor_reshape(a->queries, width);
    for (int64_t t = 0; t < a->queries.rows; t++) {
        const int64_t start = causal_mask_start(&a->causal_mask, t),
                      visible = count_keys((Tensor){0}, &a->causal_mask, t);
        for (int64_t s = 0; s < visible; s++) {
            ranking.scores[s] = 0;
            ranking.taken[s] = false;
            for (int64_t j = 0; j < heads; j++)
                ranking.scores[s] +=
                    get(a->weights, t, j) *
                    fmax(0, dot(queries, t * heads + j, a->keys, start + s, width));
        }
        for (int64_t i = 0; i < min_i64(top_k, visible); i++)
            take_best(ranking.scores, ranking.taken, visible);

        int64_t count = 0;
        for (int64_t s = 0; s < visible; s++) {
            if (ranking.taken[s])
                *index_at(a->selection, t, count++) = (int32_t)(start + s);
        }
        while (count < top_k)
            *index_at(a->selection, t, count++) = -1;
    }
}

// One head's attention over token t's keys. Returns the logsumexp.
static double attend(const AttentionArgs *a, int64_t t, int64_t head, double *probabilities) {
    const int64_t width = a->keys.cols, count = count_keys(a->selection, &a->causal_mask, t);
    const Tensor query = tensor_cols(a->queries, head * width, width);
    for (int64_t i = 0; i < count; i++)
        probabilities[i] =
            a->scale * dot(query, t, a->keys, key_at(a->selection, &a->causal_mask, t, i), width);
    return softmax(probabilities, count);
}

// out[t] = the weighted sum of token t's rows of `keys`, in as many columns as out has.
static void weighted_sum_of_keys(Tensor out, Tensor keys, const AttentionArgs *a, int64_t t,
                                 const double *weights) {
    const int64_t count = count_keys(a->selection, &a->causal_mask, t);
    for (int64_t j = 0; j < out.cols; j++) {
        double sum = 0;
        for (int64_t i = 0; i < count; i++)
            sum += weights[i] * get(keys, key_at(a->selection, &a->causal_mask, t, i), j);
        set(out, t, j, sum);
    }
}

static double *take_key_weights(const AttentionArgs *a, Workspace *workspace) {
    return workspace_take(workspace, a->causal_mask.seq_len * (int64_t)sizeof(double));
}

void ref_attention_size(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    take_key_weights(a, workspace);
}

void ref_attention(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    double *probabilities = take_key_weights(a, workspace);
    const int64_t heads = a->logsumexp.cols, rank = a->out.cols / heads;
    for (int64_t t = 0; t < a->queries.rows; t++) {
        for (int64_t head = 0; head < heads; head++) {
            set(a->logsumexp, t, head, attend(a, t, head, probabilities));
            double largest = 0;
            for (int64_t i = 0, count = count_keys(a->selection, &a->causal_mask, t); i < count;
                 i++)
                largest = fmax(largest, probabilities[i]);
            if (tensor_present(a->largest))
                set(a->largest, t, head, get(a->logsumexp, t, head) + log(largest));
            weighted_sum_of_keys(tensor_cols(a->out, head * rank, rank), a->keys, a, t,
                                 probabilities);
        }
    }
}

void ref_attention_backward_size(const Backend *backend, const AttentionBackwardArgs *a,
                                 Workspace *workspace) {
    take_key_weights(&a->forward, workspace);
    take_key_weights(&a->forward, workspace);
}

void ref_attention_backward(const Backend *backend, const AttentionBackwardArgs *a,
                            Workspace *workspace) {
    const AttentionArgs *f = &a->forward;
    double *probabilities = take_key_weights(f, workspace),
           *dlogits = take_key_weights(f, workspace);
    const int64_t heads = f->logsumexp.cols, rank = f->out.cols / heads, width = f->keys.cols;
    ref_fill(backend, &(FillArgs){.out = a->dkeys}, workspace);

    for (int64_t t = 0; t < f->queries.rows; t++) {
        const int64_t count = count_keys(f->selection, &f->causal_mask, t);
        for (int64_t head = 0; head < heads; head++) {
            const Tensor query = tensor_cols(f->queries, head * width, width);
            const Tensor dout = tensor_cols(a->dout, head * rank, rank);
            attend(f, t, head, probabilities);
            double mean = 0;
            for (int64_t i = 0; i < count; i++)
                mean += probabilities[i] *
                        dot(dout, t, f->keys, key_at(f->selection, &f->causal_mask, t, i), rank);
            for (int64_t i = 0; i < count; i++) {
                const double dprobability =
                    dot(dout, t, f->keys, key_at(f->selection, &f->causal_mask, t, i), rank);
                dlogits[i] = f->scale * probabilities[i] * (dprobability - mean);
                for (int64_t j = 0; j < width; j++) {
                    const double as_value = j < rank ? probabilities[i] * get(dout, t, j) : 0;
                    add(a->dkeys, key_at(f->selection, &f->causal_mask, t, i), j,
                        dlogits[i] * get(query, t, j) + as_value);
                }
            }
            weighted_sum_of_keys(tensor_cols(a->dqueries, head * width, width), f->keys, f, t,
                                 dlogits);
        }
    }
}

void ref_index_loss_size(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    for (int i = 0; i < 3; i++)
        take_key_weights(&a->attention, workspace);
}

static double index_dot(const IndexLossArgs *a, int64_t t, int64_t head, int64_t i) {
    const int64_t width = a->index.keys.cols;
    return dot(tensor_cols(a->index.queries, head * width, width), t, a->index.keys,
               key_at(a->attention.selection, &a->attention.causal_mask, t, i), width);
}

// Returns token t's loss, and leaves the gradient of its scores in q.
static double divergence(const IndexLossArgs *a, int64_t t, double *p, double *q,
                         double *temporary) {
    const AttentionArgs *f = &a->attention;
    const int64_t count = count_keys(f->selection, &f->causal_mask, t),
                  heads = a->attention.logsumexp.cols;
    for (int64_t i = 0; i < count; i++) {
        p[i] = q[i] = 0;
        for (int64_t j = 0; j < a->index.weights.cols; j++)
            q[i] += a->score_scale * get(a->index.weights, t, j) * fmax(0, index_dot(a, t, j, i));
    }
    for (int64_t head = 0; head < heads; head++) {
        attend(&a->attention, t, head, temporary);
        for (int64_t i = 0; i < count; i++)
            p[i] += temporary[i] / (double)heads;
    }
    memcpy(temporary, q, (size_t)count * sizeof *q);
    const double logsumexp = softmax(q, count), is_token = *index_at(a->real, t, 0) != 0;
    double loss = 0;
    for (int64_t i = 0; i < count; i++) {
        loss += is_token * p[i] * (log(fmax(p[i], 1e-10)) - (temporary[i] - logsumexp));
        q[i] = is_token * a->grad_scale * a->score_scale * (q[i] - p[i]);
    }
    return loss;
}

void ref_index_loss(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    const AttentionArgs *f = &a->attention;
    double *p = take_key_weights(f, workspace), *dscores = take_key_weights(f, workspace);
    double *ddots = take_key_weights(f, workspace);
    const int64_t width = a->index.keys.cols;
    ref_fill(backend, &(FillArgs){.out = a->dkeys}, workspace);
    for (int64_t t = 0; t < f->queries.rows; t++) {
        set(a->losses, t, 0, divergence(a, t, p, dscores, ddots));
        for (int64_t j = 0; j < a->index.weights.cols; j++) {
            double dweight = 0;
            for (int64_t i = 0, count = count_keys(f->selection, &f->causal_mask, t); i < count;
                 i++) {
                const double value = index_dot(a, t, j, i);
                dweight += dscores[i] * fmax(0, value);
                ddots[i] = value > 0 ? dscores[i] * get(a->index.weights, t, j) : 0;
                for (int64_t col = 0; col < width; col++)
                    add(a->dkeys, key_at(f->selection, &f->causal_mask, t, i), col,
                        ddots[i] * get(a->index.queries, t, j * width + col));
            }
            set(a->dweights, t, j, dweight);
            weighted_sum_of_keys(tensor_cols(a->dqueries, j * width, width), a->index.keys, f, t,
                                 ddots);
        }
    }
}
