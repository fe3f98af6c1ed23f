// The sequence-wise balance loss, a document at a time.
#include "backend/cpu/internal.h"
#include "backend/cpu/scores.h"

typedef struct {
    const BalanceLossArgs *args;
    Tensor favourites, favourite_logits; // [T, K]: each token's K largest logits
    float *losses;                       // [T]
    float *shares;                       // [E]: f, for the current document
    int64_t first, length;               // the current document
} BalanceJob;

static BalanceJob plan_balance(const BalanceLossArgs *a, Workspace *workspace) {
    const Tensor chosen = a->forward.experts;
    BalanceJob job = {.args = a};
    job.favourites = workspace_tensor(workspace, DTYPE_I32, chosen.rows, chosen.cols);
    job.favourite_logits = workspace_tensor(workspace, DTYPE_F32, chosen.rows, chosen.cols);
    job.losses = workspace_take(workspace, chosen.rows * 4);
    job.shares = workspace_take(workspace, a->dlogits.cols * 4);
    return job;
}

static void find_favourites(const void *context, int64_t first, int64_t end) {
    const BalanceJob *job = context;
    const Tensor logits = job->args->forward.logits;
    for (int64_t t = first; t < end; t++) {
        Leaders best = {tensor_at(job->favourites, t, 0), tensor_at(job->favourite_logits, t, 0),
                        job->favourites.cols, 0};
        const float *row = tensor_at(logits, t, 0);
        for (int64_t e = 0; e < logits.cols; e++)
            leaders_offer(&best, e, row[e]);
    }
}

static void count_shares(const BalanceJob *job) {
    const int64_t experts = job->args->dlogits.cols, choices = job->length * job->favourites.cols;
    const int32_t *favourites = tensor_at(job->favourites, job->first, 0);
    memset(job->shares, 0, (size_t)experts * sizeof *job->shares);
    for (int64_t i = 0; i < choices; i++)
        job->shares[favourites[i]]++;
    for (int64_t e = 0; e < experts; e++)
        job->shares[e] *= (float)experts / (float)choices;
}

// p is normalised already under a softmax, so only a sigmoid adds its 1 - s.
static void balance_tokens(const void *context, int64_t first, int64_t end) {
    const BalanceJob *job = context;
    const BalanceLossArgs *a = job->args;
    for (int64_t t = job->first + first; t < job->first + end; t++) {
        const Scores scores = scores_of(&a->forward, t);
        float sum = 1e-20F, weighted = 0, *dlogits = tensor_at(a->dlogits, t, 0);
        for (int64_t e = 0; e < a->dlogits.cols; e++) {
            const float score = score_at(&scores, e);
            sum += score;
            weighted += job->shares[e] * score;
        }
        const float loss = weighted / sum, factor = a->scale / ((float)job->length * sum);
        job->losses[t] = loss;
        for (int64_t e = 0; e < a->dlogits.cols; e++) {
            const float score = score_at(&scores, e);
            dlogits[e] +=
                factor * (job->shares[e] - loss) * score * (scores.softmax ? 1 : 1 - score);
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
    parallel_ranges(backend, find_favourites, &job, a->dlogits.rows, a->dlogits.cols);
    for (int64_t end = a->dlogits.rows; end > 0; end = job.first) {
        job.first = starts[end - 1];
        job.length = end - job.first;
        if (!real[job.first])
            continue;
        count_shares(&job);
        parallel_ranges(backend, balance_tokens, &job, job.length, a->dlogits.cols);
        for (int64_t t = job.first; t < end; t++)
            *total += job.losses[t] / (double)job.length;
    }
}
