// The sequence-wise balance loss, a document at a time.
#include "engine/backend/cpu/internal.h"
#include "engine/backend/cpu/scores.h"

typedef struct {
    const FavouritesArgs *args;
    Tensor logits; // of the favourites
} FavouritesJob;

static FavouritesJob plan_favourites(const FavouritesArgs *a, Workspace *workspace) {
    return (FavouritesJob){
        a, workspace_tensor(workspace, DTYPE_F32, a->experts.rows, a->experts.cols)};
}

static void find_favourites(const void *context, int64_t first, int64_t end) {
    const FavouritesJob *job = context;
    const FavouritesArgs *a = job->args;
    for (int64_t t = first; t < end; t++) {
        Leaders best = {tensor_at(a->experts, t, 0), tensor_at(job->logits, t, 0), a->experts.cols,
                        0};
        const float *row = tensor_at(a->logits, t, 0);
        for (int64_t e = 0; e < a->logits.cols; e++)
            leaders_offer(&best, e, row[e]);
    }
}

void cpu_favourites_size(const Backend *backend, const FavouritesArgs *a, Workspace *workspace) {
    plan_favourites(a, workspace);
}

void cpu_favourites(const Backend *backend, const FavouritesArgs *a, Workspace *workspace) {
    const FavouritesJob job = plan_favourites(a, workspace);
    parallel_ranges(backend, find_favourites, &job, a->logits.rows, a->logits.cols);
}

typedef struct {
    const BalanceLossArgs *args;
    float *losses;         // [T]
    float *shares;         // [E]: f, for the current document
    int64_t first, length; // its first row here, and all its tokens
} BalanceJob;

static BalanceJob plan_balance(const BalanceLossArgs *a, Workspace *workspace) {
    BalanceJob job = {.args = a};
    job.losses = workspace_take(workspace, a->dlogits.rows * 4);
    job.shares = workspace_take(workspace, a->dlogits.cols * 4);
    return job;
}

static void count_shares(BalanceJob *job, int64_t start) {
    const BalanceLossArgs *a = job->args;
    const int32_t *starts = tensor_at(a->all_starts, start, 0),
                  *favourites = tensor_at(a->all_favourites, start, 0);
    job->length = 0;
    while (start + job->length < a->all_starts.rows && starts[job->length] == start)
        job->length++;
    const int64_t experts = a->dlogits.cols, choices = job->length * a->all_favourites.cols;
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
    for (int64_t end = a->dlogits.rows; end > 0; end = job.first) {
        job.first = end - 1;
        while (job.first > 0 && starts[job.first - 1] == starts[end - 1])
            job.first--;
        if (!real[job.first])
            continue;
        count_shares(&job, starts[job.first]);
        parallel_ranges(backend, balance_tokens, &job, end - job.first, a->dlogits.cols);
        for (int64_t t = job.first; t < end; t++)
            *total += job.losses[t] / (double)job.length;
    }
}
