// Sparse and dense attention, forward and backward, over blocks of tokens that share their keys.
#include "engine/backend/cpu/key_gradients.h"

typedef struct {
    const AttentionArgs *args;
    const AttentionBackwardArgs *backward;
    KeyBlocks blocks;
    int64_t heads, rank, width;
} Attention;

static Attention attention_of(const Backend *backend, const AttentionArgs *a,
                              const AttentionBackwardArgs *backward) {
    return (Attention){a,
                       backward,
                       key_blocks_of(backend, a),
                       a->logsumexp.cols,
                       a->out.cols / a->logsumexp.cols,
                       a->keys.cols};
}

typedef struct {
    KeySpace keys;
    Tensor logits, probabilities;
} ForwardSpace;

static ForwardSpace take_forward_space(const Attention *at, Workspace *workspace) {
    const Dtype dtype = at->args->keys.dtype;
    ForwardSpace space;
    space.keys = take_key_space(&at->blocks, dtype, at->heads, at->width, workspace);
    space.logits = take_key_weights(&at->blocks, DTYPE_F32, at->heads, workspace);
    space.probabilities = take_key_weights(&at->blocks, dtype, at->heads, workspace);
    return space;
}

static void forward_task(const void *context, int64_t index, Workspace *own) {
    const Attention *at = context;
    const AttentionArgs *a = at->args;
    const AttentionKernels *kernels = kernels_of(at->blocks.backend)->attention;
    const ForwardSpace space = take_forward_space(at, own);
    const KeyBlock block =
        key_block(&at->blocks, at->blocks.count - 1 - index); // the shortest last
    float *logsumexp = tensor_at(a->logsumexp, block.first, 0);
    float *largest = (float *)tensor_rows(a->largest, block.first, block.tokens).data;

    dot_keys(space.logits, block_heads(&block, a->queries, at->width), a->keys, &block,
             &space.keys);
    for (int64_t t = 0, row = 0; t < block.tokens; t++) {
        const Range seen = seen_by(&at->blocks, &block, block.first + t);
        for (int64_t h = 0; h < at->heads; h++, row++) {
            logsumexp[row] =
                kernels->softmax(tensor_at(space.probabilities, row, seen.first), a->keys.dtype,
                                 tensor_at(space.logits, row, seen.first), seen.count, a->scale,
                                 largest ? largest + row : NULL);
            clear_unseen(space.probabilities, row, &block, seen);
        }
    }
    mix_keys(block_heads(&block, a->out, at->rank), space.probabilities, a->keys, &block,
             &space.keys);
}

static ThreadWorkspaces plan_forward(const Attention *at, Workspace *workspace) {
    Workspace one = {0};
    take_forward_space(at, &one);
    return take_thread_workspaces(at->blocks.backend, workspace, one);
}

void cpu_attention_size(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    const Attention at = attention_of(backend, a, NULL);
    plan_forward(&at, workspace);
}

void cpu_attention(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    const Attention at = attention_of(backend, a, NULL);
    parallel_tasks(backend, forward_task, &at, at.blocks.count, plan_forward(&at, workspace));
}

// A key is also a value, so the backward pass stacks both parts of its gradient:
//
//     factors = [queries; dout, zero-padded]      weights = [dlogits; probabilities]

typedef struct {
    KeySpace keys;
    Tensor dots; // factors * keys^T: the logits, then the probabilities' gradients
} BackwardSpace;

static BackwardSpace take_backward_space(const Attention *at, Workspace *workspace) {
    BackwardSpace space;
    space.keys =
        take_key_space(&at->blocks, at->args->keys.dtype, 2 * at->heads, at->width, workspace);
    space.dots = take_key_weights(&at->blocks, DTYPE_F32, 2 * at->heads, workspace);
    return space;
}

static void stack_factors(Tensor factors, Tensor queries, Tensor dout) {
    const size_t size = (size_t)dtype_size(factors.dtype);
    memcpy(factors.data, queries.data, (size_t)tensor_bytes(queries));
    for (int64_t row = 0; row < dout.rows; row++) {
        memcpy(tensor_at(factors, dout.rows + row, 0), tensor_at(dout, row, 0),
               (size_t)dout.cols * size);
        memset(tensor_at(factors, dout.rows + row, dout.cols), 0,
               (size_t)(factors.cols - dout.cols) * size);
    }
}

static void backward_block(const void *context, const KeyBlock *block, Tensor factors,
                           Tensor weights, Workspace *own) {
    const Attention *at = context;
    const AttentionArgs *f = at->args;
    const AttentionKernels *kernels = kernels_of(at->blocks.backend)->attention;
    const BackwardSpace space = take_backward_space(at, own);
    const float *logsumexp = tensor_at(f->logsumexp, block->first, 0);
    const int64_t half = block->tokens * at->heads;

    stack_factors(factors, block_heads(block, f->queries, at->width),
                  block_heads(block, at->backward->dout, at->rank));
    dot_keys(space.dots, factors, f->keys, block, &space.keys);
    for (int64_t t = 0, row = 0; t < block->tokens; t++) {
        const Range seen = seen_by(&at->blocks, block, block->first + t);
        for (int64_t h = 0; h < at->heads; h++, row++) {
            kernels->softmax_backward(tensor_at(weights, row, seen.first),
                                      tensor_at(weights, half + row, seen.first), weights.dtype,
                                      tensor_at(space.dots, row, seen.first),
                                      tensor_at(space.dots, half + row, seen.first), seen.count,
                                      f->scale, logsumexp[row]);
            clear_unseen(weights, row, block, seen);
            clear_unseen(weights, half + row, block, seen);
        }
    }
    mix_keys(block_heads(block, at->backward->dqueries, at->width), weights, f->keys, block,
             &space.keys);
}

static KeyGradients plan_backward(const Attention *at) {
    KeyGradients gradients = {at->blocks,          backward_block,       at,
                              at->backward->dkeys, at->args->keys.dtype, 2 * at->heads};
    take_backward_space(at, &gradients.prepare_needs);
    return gradients;
}

void cpu_attention_backward_size(const Backend *backend, const AttentionBackwardArgs *a,
                                 Workspace *workspace) {
    const Attention at = attention_of(backend, &a->forward, a);
    const KeyGradients gradients = plan_backward(&at);
    key_gradients_size(&gradients, workspace);
}

void cpu_attention_backward(const Backend *backend, const AttentionBackwardArgs *a,
                            Workspace *workspace) {
    const Attention at = attention_of(backend, &a->forward, a);
    const KeyGradients gradients = plan_backward(&at);
    key_gradients_run(&gradients, workspace);
}
