// The indexer's loss and gradients. Attention's probabilities are found again block by block, so
// that even dense attention needs no sequence-by-sequence buffer.
#include "engine/backend/cpu/key_gradients.h"

typedef struct {
    const IndexLossArgs *args;
    KeyBlocks blocks;
    int64_t heads, index_heads;
} IndexLoss;

typedef struct {
    KeySpace attention, index;
    Tensor logits, dots;
    float *target, *scores; // one token's
} LossSpace;

static LossSpace take_loss_space(const IndexLoss *job, Workspace *workspace) {
    const Tensor keys = job->args->attention.keys, index_keys = job->args->index.keys;
    LossSpace space;
    space.attention = take_key_space(&job->blocks, keys.dtype, job->heads, keys.cols, workspace);
    space.index = take_key_space(&job->blocks, index_keys.dtype, job->index_heads, index_keys.cols,
                                 workspace);
    space.logits = take_key_weights(&job->blocks, DTYPE_F32, job->heads, workspace);
    space.dots = take_key_weights(&job->blocks, DTYPE_F32, job->index_heads, workspace);
    space.target = workspace_take(workspace, job->blocks.most_keys * 4);
    space.scores = workspace_take(workspace, job->blocks.most_keys * 4);
    return space;
}

static void token_loss(const IndexLoss *job, const LossSpace *space, const KeyBlock *block,
                       int64_t place, Tensor ddots) {
    const IndexLossArgs *a = job->args;
    const AttentionKernels *kernels = kernels_of(job->blocks.backend)->attention;
    const int64_t t = block->first + place, first_row = place * job->index_heads;
    const Range seen = seen_by(&job->blocks, block, t);
    const float *logsumexp = tensor_at(a->attention.logsumexp, t, 0),
                *weights = tensor_at(a->index.weights, t, 0);
    const bool real = *(const int32_t *)tensor_at(a->real, t, 0);

    memset(space->target, 0, (size_t)seen.count * sizeof *space->target);
    for (int64_t h = 0; h < job->heads; h++)
        kernels->add_probabilities(
            space->target, tensor_at(space->logits, place * job->heads + h, seen.first), seen.count,
            a->attention.scale, logsumexp[h], 1 / (float)job->heads);
    kernels->index_scores(space->scores, tensor_at(space->dots, first_row, seen.first),
                          space->dots.stride, weights, job->index_heads, seen.count);
    const float loss = kernels->divergence(space->scores, space->target, seen.count, a->score_scale,
                                           real ? a->grad_scale : 0);
    *(float *)tensor_at(a->losses, t, 0) = real ? loss : 0;

    float *dweights = tensor_at(a->dweights, t, 0);
    for (int64_t j = 0; j < job->index_heads; j++) {
        dweights[j] =
            kernels->index_scores_backward(tensor_at(ddots, first_row + j, seen.first), ddots.dtype,
                                           tensor_at(space->dots, first_row + j, seen.first),
                                           space->scores, weights[j], seen.count);
        clear_unseen(ddots, first_row + j, block, seen);
    }
}

static void block_loss(const void *context, const KeyBlock *block, Tensor queries, Tensor ddots,
                       Workspace *own) {
    const IndexLoss *job = context;
    const IndexLossArgs *a = job->args;
    const LossSpace space = take_loss_space(job, own);
    memcpy(queries.data, tensor_at(a->index.queries, block->first, 0),
           (size_t)tensor_bytes(queries));
    dot_keys(space.logits, block_heads(block, a->attention.queries, a->attention.keys.cols),
             a->attention.keys, block, &space.attention);
    dot_keys(space.dots, queries, a->index.keys, block, &space.index);
    for (int64_t place = 0; place < block->tokens; place++)
        token_loss(job, &space, block, place, ddots);
    mix_keys(block_heads(block, a->dqueries, queries.cols), ddots, a->index.keys, block,
             &space.index);
}

static KeyGradients plan_loss(IndexLoss *job, const Backend *backend, const IndexLossArgs *a) {
    *job = (IndexLoss){a, key_blocks_of(backend, &a->attention), a->attention.logsumexp.cols,
                       a->index.weights.cols};
    KeyGradients gradients = {job->blocks, block_loss,          job,
                              a->dkeys,    a->index.keys.dtype, job->index_heads};
    take_loss_space(job, &gradients.prepare_needs);
    return gradients;
}

void cpu_index_loss_size(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    IndexLoss job;
    const KeyGradients gradients = plan_loss(&job, backend, a);
    key_gradients_size(&gradients, workspace);
}

void cpu_index_loss(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    IndexLoss job;
    const KeyGradients gradients = plan_loss(&job, backend, a);
    key_gradients_run(&gradients, workspace);
}
