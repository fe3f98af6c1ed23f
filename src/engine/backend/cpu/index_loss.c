// The indexer's loss and gradients. Attention's probabilities are found again block by block, so
// that even dense attention needs no sequence-by-sequence buffer.
#include "engine/backend/cpu/key_gradients.h"

typedef struct {
    const IndexLossArgs *args;
    KeyBlocks blocks;
    int64_t heads, index_heads;
} IndexLossJob;

typedef struct {
    KeyBuffers attention, index;
    Tensor logits, dots;
    float *target, *scores; // one token's
} LossBuffers;

static LossBuffers take_loss_buffers(const IndexLossJob *job, Workspace *workspace) {
    const Tensor keys = job->args->attention.keys, index_keys = job->args->index.keys;
    LossBuffers buffers;
    buffers.attention =
        take_key_buffers(&job->blocks, keys.dtype, job->heads, keys.cols, workspace);
    buffers.index = take_key_buffers(&job->blocks, index_keys.dtype, job->index_heads,
                                     index_keys.cols, workspace);
    buffers.logits = take_key_weights(&job->blocks, DTYPE_F32, job->heads, workspace);
    buffers.dots = take_key_weights(&job->blocks, DTYPE_F32, job->index_heads, workspace);
    buffers.target = workspace_take(workspace, job->blocks.max_keys * 4);
    buffers.scores = workspace_take(workspace, job->blocks.max_keys * 4);
    return buffers;
}

static void token_loss(const IndexLossJob *job, const LossBuffers *buffers, const KeyBlock *block,
                       int64_t place, Tensor ddots) {
    const IndexLossArgs *a = job->args;
    const AttentionKernels *kernels = kernels_of(job->blocks.backend)->attention;
    const int64_t t = block->first + place, first_row = place * job->index_heads;
    const Range visible = visible_keys(&job->blocks, block, t);
    const float *logsumexp = tensor_at(a->attention.logsumexp, t, 0),
                *weights = tensor_at(a->index.weights, t, 0);
    const bool real = *(const int32_t *)tensor_at(a->real, t, 0);

    memset(buffers->target, 0, (size_t)visible.count * sizeof *buffers->target);
    for (int64_t h = 0; h < job->heads; h++)
        kernels->add_probabilities(
            buffers->target, tensor_at(buffers->logits, place * job->heads + h, visible.first),
            visible.count, a->attention.scale, logsumexp[h], 1 / (float)job->heads);
    kernels->index_scores(buffers->scores, tensor_at(buffers->dots, first_row, visible.first),
                          buffers->dots.stride, weights, job->index_heads, visible.count);
    const float loss = kernels->divergence(buffers->scores, buffers->target, visible.count,
                                           a->score_scale, real ? a->grad_scale : 0);
    *(float *)tensor_at(a->losses, t, 0) = real ? loss : 0;

    float *dweights = tensor_at(a->dweights, t, 0);
    for (int64_t j = 0; j < job->index_heads; j++) {
        dweights[j] = kernels->index_scores_backward(
            tensor_at(ddots, first_row + j, visible.first), ddots.dtype,
            tensor_at(buffers->dots, first_row + j, visible.first), buffers->scores, weights[j],
            visible.count);
        clear_masked(ddots, first_row + j, block, visible);
    }
}

static void block_loss(const void *context, const KeyBlock *block, Tensor queries, Tensor ddots,
                       Workspace *scratch) {
    const IndexLossJob *job = context;
    const IndexLossArgs *a = job->args;
    const LossBuffers buffers = take_loss_buffers(job, scratch);
    memcpy(queries.data, tensor_at(a->index.queries, block->first, 0),
           (size_t)tensor_bytes(queries));
    dot_keys(buffers.logits, block_heads(block, a->attention.queries, a->attention.keys.cols),
             a->attention.keys, block, &buffers.attention);
    dot_keys(buffers.dots, queries, a->index.keys, block, &buffers.index);
    for (int64_t place = 0; place < block->tokens; place++)
        token_loss(job, &buffers, block, place, ddots);
    apply_weights(block_heads(block, a->dqueries, queries.cols), ddots, a->index.keys, block,
                  &buffers.index);
}

static KeyGradients plan_loss(IndexLossJob *job, const Backend *backend, const IndexLossArgs *a) {
    *job = (IndexLossJob){a, key_blocks_of(backend, &a->attention), a->attention.logsumexp.cols,
                          a->index.weights.cols};
    KeyGradients gradients = {job->blocks, block_loss,          job,
                              a->dkeys,    a->index.keys.dtype, job->index_heads};
    take_loss_buffers(job, &gradients.prepare_size);
    return gradients;
}

void cpu_index_loss_size(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    IndexLossJob job;
    const KeyGradients gradients = plan_loss(&job, backend, a);
    key_gradients_size(&gradients, workspace);
}

void cpu_index_loss(const Backend *backend, const IndexLossArgs *a, Workspace *workspace) {
    IndexLossJob job;
    const KeyGradients gradients = plan_loss(&job, backend, a);
    key_gradients_run(&gradients, workspace);
}
