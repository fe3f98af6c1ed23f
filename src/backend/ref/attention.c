#include "backend/ref/internal.h"

static double dot(Tensor a, int64_t a_row, Tensor b, int64_t b_row, int64_t count) {
    double sum = 0;
    for (int64_t j = 0; j < count; j++)
        sum += get(a, a_row, j) * get(b, b_row, j);
    return sum;
}

typedef struct {
    double *scores;
    bool *taken;
} Ranking;

static Ranking take_ranking(const IndexSelectArgs *a, Workspace *workspace) {
    Ranking ranking;
    ranking.scores = workspace_take(workspace, a->keys.rows * (int64_t)sizeof(double));
    ranking.taken = workspace_take(workspace, a->keys.rows);
    return ranking;
}

void ref_index_select_size(const Backend *backend, const IndexSelectArgs *a, Workspace *workspace) {
    take_ranking(a, workspace);
}

void ref_index_select(const Backend *backend, const IndexSelectArgs *a, Workspace *workspace) {
    const Ranking ranking = take_ranking(a, workspace);
    const int64_t heads = a->weights.cols, width = a->keys.cols, top_k = a->selection.cols;
    const Tensor queries = tensor_reshape(a->queries, width);
    for (int64_t t = 0; t < a->keys.rows; t++) {
        const int64_t start = *index_at(a->starts, t, 0), visible = t + 1 - start;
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

static int64_t count_selected(Tensor selection, int64_t t) {
    int64_t count = 0;
    while (count < selection.cols && *index_at(selection, t, count) >= 0)
        count++;
    return count;
}

// One head's attention over token t's selection. Returns the logsumexp.
static double attend(const SparseAttentionArgs *a, int64_t t, int64_t head, double *probabilities) {
    const int64_t width = a->keys.cols, count = count_selected(a->selection, t);
    const Tensor query = tensor_cols(a->queries, head * width, width);
    double largest = -INFINITY, sum = 0;
    for (int64_t i = 0; i < count; i++) {
        probabilities[i] = a->scale * dot(query, t, a->keys, *index_at(a->selection, t, i), width);
        largest = fmax(largest, probabilities[i]);
    }
    for (int64_t i = 0; i < count; i++)
        sum += exp(probabilities[i] - largest);
    for (int64_t i = 0; i < count; i++)
        probabilities[i] = exp(probabilities[i] - largest) / sum;
    return largest + log(sum);
}

// out[t] = the sum of token t's selected keys, weighted, in as many columns as out has.
static void mix_keys(Tensor out, const SparseAttentionArgs *a, int64_t t, const double *weights) {
    const int64_t count = count_selected(a->selection, t);
    for (int64_t j = 0; j < out.cols; j++) {
        double sum = 0;
        for (int64_t i = 0; i < count; i++)
            sum += weights[i] * get(a->keys, *index_at(a->selection, t, i), j);
        set(out, t, j, sum);
    }
}

static double *take_key_weights(const SparseAttentionArgs *a, Workspace *workspace) {
    return workspace_take(workspace, a->selection.cols * (int64_t)sizeof(double));
}

void ref_sparse_attention_size(const Backend *backend, const SparseAttentionArgs *a,
                               Workspace *workspace) {
    take_key_weights(a, workspace);
}

void ref_sparse_attention(const Backend *backend, const SparseAttentionArgs *a,
                          Workspace *workspace) {
    double *probabilities = take_key_weights(a, workspace);
    const int64_t heads = a->logsumexp.cols, rank = a->out.cols / heads;
    for (int64_t t = 0; t < a->keys.rows; t++) {
        for (int64_t head = 0; head < heads; head++) {
            set(a->logsumexp, t, head, attend(a, t, head, probabilities));
            mix_keys(tensor_cols(a->out, head * rank, rank), a, t, probabilities);
        }
    }
}

void ref_sparse_attention_backward_size(const Backend *backend,
                                        const SparseAttentionBackwardArgs *a,
                                        Workspace *workspace) {
    take_key_weights(&a->forward, workspace);
    take_key_weights(&a->forward, workspace);
}

void ref_sparse_attention_backward(const Backend *backend, const SparseAttentionBackwardArgs *a,
                                   Workspace *workspace) {
    const SparseAttentionArgs *f = &a->forward;
    double *probabilities = take_key_weights(f, workspace),
           *dlogits = take_key_weights(f, workspace);
    const int64_t heads = f->logsumexp.cols, rank = f->out.cols / heads, width = f->keys.cols;
    ref_fill(backend, &(FillArgs){.out = a->dkeys}, workspace);

    for (int64_t t = 0; t < f->keys.rows; t++) {
        const int32_t *selected = index_at(f->selection, t, 0);
        const int64_t count = count_selected(f->selection, t);
        for (int64_t head = 0; head < heads; head++) {
            const Tensor query = tensor_cols(f->queries, head * width, width);
            const Tensor dout = tensor_cols(a->dout, head * rank, rank);
            attend(f, t, head, probabilities);
            double mean = 0;
            for (int64_t i = 0; i < count; i++)
                mean += probabilities[i] * dot(dout, t, f->keys, selected[i], rank);
            for (int64_t i = 0; i < count; i++) {
                const double dprobability = dot(dout, t, f->keys, selected[i], rank);
                dlogits[i] = f->scale * probabilities[i] * (dprobability - mean);
                for (int64_t j = 0; j < width; j++) {
                    const double as_value = j < rank ? probabilities[i] * get(dout, t, j) : 0;
                    add(a->dkeys, selected[i], j, dlogits[i] * get(query, t, j) + as_value);
                }
            }
            mix_keys(tensor_cols(a->dqueries, head * width, width), f, t, dlogits);
        }
    }
}
