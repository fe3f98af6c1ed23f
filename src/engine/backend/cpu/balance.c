// The sequence-wise balance loss, a document at a time.
#include "engine/backend/cpu/internal.h"
#include "engine/backend/cpu/scores.h"

typedef struct {
    const TopkIndicesArgs *args;
    Tensor logits; // of the favourites
} TopkIndicesJob;

static TopkIndicesJob plan_topk_indices(const TopkIndicesArgs *a, Workspace *workspace) {
    return (TopkIndicesJob){
        a, workspace_tensor(workspace, DTYPE_F32, a->experts.rows, a->experts.cols)};
}

static void find_topk_indices(const void *context, int64_t first, int64_t end) {
    const TopkIndicesJob *job = context;
    const TopkIndicesArgs *a = job->args;
    for (int64_t t = first; t < end; t++) {
        TopList best = {tensor_at(a->experts, t, 0), tensor_at(job->logits, t, 0), a->experts.cols,
                        0};
        const float *row = tensor_at(a->logits, t, 0);
        for (int64_t e = 0; e < a->logits.cols; e++)
            top_list_insert(&best, e, row[e]);
    }
}

void cpu_topk_indices_size(const Backend *backend, const TopkIndicesArgs *a, Workspace *workspace) {
    plan_topk_indices(a, workspace);
}

void cpu_topk_indices(const Backend *backend, const TopkIndicesArgs *a, Workspace *workspace) {
    const TopkIndicesJob job = plan_topk_indices(a, workspace);
    parallel_ranges(backend, find_topk_indices, &job, a->logits.rows, a->logits.cols);
}

typedef struct {
    const BalanceLossArgs *args;
    float *losses;         // [T]
    float *fractions;      // [E]: f, for the current document
    int64_t first, length; // its first row here, and all its tokens
} BalanceJob;

static BalanceJob plan_balance(const BalanceLossArgs *a, Workspace *workspace) {
    BalanceJob job = {.args = a};
    job.losses = workspace_take(workspace, a->dlogits.rows * 4);
    job.fractions = workspace_take(workspace, a->dlogits.cols * 4);
    return job;
}

static void count_fractions(BalanceJob *job, int64_t start) {
    const BalanceLossArgs *a = job->args;
    const int32_t *starts = tensor_at(a->all_starts, start, 0),
                  *topk_indices = tensor_at(a->all_topk_indices, start, 0);
    job->length = 0;
    while (start + job->length < a->all_starts.rows && starts[job->length] == start)
        job->length++;
    const int64_t experts = a->dlogits.cols, choices = job->length * a->all_topk_indices.cols;
    memset(job->fractions, 0, (size_t)experts * sizeof *job->fractions);
    for (int64_t i = 0; i < choices; i++)
        job->fractions[topk_indices[i]]++;
    for (int64_t e = 0; e < experts; e++)
        job->fractions[e] *= (float)experts / (float)choices;
}

// p is normalised already under a softmax, so only a sigmoid adds its 1 - s.
static void balance_tokens(const void *context, int64_t first, int64_t end) {
    const BalanceJob *job = context;
    const BalanceLossArgs *a = job->args;
    for (int64_t t = job->first + first; t < job->first + end; t++) {
        const RouterScores scores = scores_of(&a->forward, t);
        float sum = 1e-20F, weighted = 0, *dlogits = tensor_at(a->dlogits, t, 0);
        for (int64_t e = 0; e < a->dlogits.cols; e++) {
            const float score = score_at(&scores, e);
            sum += score;
            weighted += job->fractions[e] * score;
        }
        const float loss = weighted / sum, factor = a->scale / ((float)job->length * sum);
        job->losses[t] = loss;
        for (int64_t e = 0; e < a->dlogits.cols; e++) {
            const float score = score_at(&scores, e);
            dlogits[e] +=
                factor * (job->fractions[e] - loss) * score * (scores.softmax ? 1 : 1 - score);
        }
    }
}

void cpu_balance_loss_size(const Backend *backend, const BalanceLossArgs *a, Workspace *workspace) {
    plan_balance(a, workspace);
}

void cpu_balance_loss(const Backend *backend, const BalanceLossArgs *a, Workspace *workspace) {
    BalanceJob job = plan_balance(a, workspace);
    const int32_t *starts = tensor_at(a->starts, 0, 0), *real = tensor_at(a->real, 0, 0);
    double *total = tensor_at(a->total, 0, 0);
    for (int64_t end = a->dlogits.rows; end > 0; end = job.first) {
        job.first = end - 1;
        while (job.first > 0 && starts[job.first - 1] == starts[end - 1])
            job.first--;
        if (!real[job.first])
            continue;
        count_fractions(&job, starts[job.first]);
        parallel_ranges(backend, balance_tokens, &job, end - job.first, a->dlogits.cols);
        for (int64_t t = job.first; t < end; t++)
            *total += job.losses[t] / (double)job.length;
    }
}
