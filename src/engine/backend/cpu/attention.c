// Absorbed attention, sparse or dense, computed over blocks of tokens that share their keys.
#include "engine/backend/cpu/key_blocks.h"

typedef struct {
    const AttentionArgs *args;
    const AttentionBackwardArgs *backward;
    KeyBlocks blocks;
    int64_t heads, rank, width;
} AttentionJob;

static AttentionJob attention_of(const Backend *backend, const AttentionArgs *a,
                                 const AttentionBackwardArgs *backward) {
    return (AttentionJob){a,
                          backward,
                          key_blocks_of(backend, a),
                          a->logsumexp.cols,
                          a->out.cols / a->logsumexp.cols,
                          a->keys.cols};
}

typedef struct {
    KeyBuffers keys;
    Tensor logits, probabilities;
} AbsorbedForwardBuffers;

static AbsorbedForwardBuffers take_forward_buffers(const AttentionJob *at, Workspace *workspace) {
    const Dtype dtype = at->args->keys.dtype;
    AbsorbedForwardBuffers buffers;
    buffers.keys = take_key_buffers(&at->blocks, dtype, at->heads, at->width, workspace);
    buffers.logits = take_key_weights(&at->blocks, DTYPE_F32, at->heads, workspace);
    buffers.probabilities = take_key_weights(&at->blocks, dtype, at->heads, workspace);
    return buffers;
}

static void forward_task(const void *context, int64_t index, Workspace *scratch) {
    const AttentionJob *at = context;
    const AttentionArgs *a = at->args;
    const AttentionKernels *kernels = kernels_of(at->blocks.backend)->attention;
    const AbsorbedForwardBuffers buffers = take_forward_buffers(at, scratch);
    const KeyBlock block =
        key_block(&at->blocks, at->blocks.count - 1 - index); // longest blocks first
    float *logsumexp = tensor_at(a->logsumexp, block.first, 0);
    float *largest = (float *)tensor_rows(a->largest, block.first, block.tokens).data;

    dot_keys(buffers.logits, block_heads(&block, a->queries, at->width), a->keys, &block,
             &buffers.keys);
    for (int64_t t = 0, row = 0; t < block.tokens; t++) {
        const Range visible = visible_keys(&at->blocks, &block, block.first + t);
        for (int64_t h = 0; h < at->heads; h++, row++) {
            logsumexp[row] =
                kernels->softmax(tensor_at(buffers.probabilities, row, visible.first),
                                 a->keys.dtype, tensor_at(buffers.logits, row, visible.first),
                                 visible.count, a->scale, largest ? largest + row : NULL);
            clear_masked(buffers.probabilities, row, &block, visible);
        }
    }
    apply_weights(block_heads(&block, a->out, at->rank), buffers.probabilities, a->keys, &block,
                  &buffers.keys);
}

void cpu_attention(const Backend *backend, const AttentionArgs *a, Workspace *workspace) {
    const AttentionJob at = attention_of(backend, a, NULL);
    Workspace per_thread = {0};
    take_forward_buffers(&at, &per_thread);
    const ThreadWorkspaces workspaces = take_thread_workspaces(backend, workspace, per_thread);
    if (workspace->sizing)
        return;
    parallel_tasks(backend, forward_task, &at, at.blocks.count, workspaces);
}

// A key is also a value, so its gradient has two terms. The backward pass stacks them, so that one
// GEMM computes dkeys = weights^T * inputs:
//
//     inputs = [queries; dout, zero-padded]      weights = [dlogits; probabilities]

typedef struct {
    KeyBuffers keys;
    Tensor qk; // inputs * keys^T = [logits; dprobabilities]
} AbsorbedBackwardBuffers;

static AbsorbedBackwardBuffers take_backward_buffers(const AttentionJob *at, Workspace *workspace) {
    AbsorbedBackwardBuffers buffers;
    buffers.keys =
        take_key_buffers(&at->blocks, at->args->keys.dtype, 2 * at->heads, at->width, workspace);
    buffers.qk = take_key_weights(&at->blocks, DTYPE_F32, 2 * at->heads, workspace);
    return buffers;
}

static void stack_inputs(Tensor inputs, Tensor queries, Tensor dout) {
    const size_t size = (size_t)dtype_size(inputs.dtype);
    memcpy(inputs.data, queries.data, (size_t)tensor_bytes(queries));
    for (int64_t row = 0; row < dout.rows; row++) {
        memcpy(tensor_at(inputs, dout.rows + row, 0), tensor_at(dout, row, 0),
               (size_t)dout.cols * size);
        memset(tensor_at(inputs, dout.rows + row, dout.cols), 0,
               (size_t)(inputs.cols - dout.cols) * size);
    }
}

static void backward_block(const void *context, const KeyBlock *block, Tensor inputs,
                           Tensor weights, Workspace *scratch) {
    const AttentionJob *at = context;
    const AttentionArgs *f = at->args;
    const AttentionKernels *kernels = kernels_of(at->blocks.backend)->attention;
    const AbsorbedBackwardBuffers buffers = take_backward_buffers(at, scratch);
    const float *logsumexp = tensor_at(f->logsumexp, block->first, 0);
    const int64_t half = block->tokens * at->heads;

    stack_inputs(inputs, block_heads(block, f->queries, at->width),
                 block_heads(block, at->backward->dout, at->rank));
    dot_keys(buffers.qk, inputs, f->keys, block, &buffers.keys);
    for (int64_t t = 0, row = 0; t < block->tokens; t++) {
        const Range visible = visible_keys(&at->blocks, block, block->first + t);
        for (int64_t h = 0; h < at->heads; h++, row++) {
            kernels->softmax_backward(tensor_at(weights, row, visible.first),
                                      tensor_at(weights, half + row, visible.first), weights.dtype,
                                      tensor_at(buffers.qk, row, visible.first),
                                      tensor_at(buffers.qk, half + row, visible.first),
                                      visible.count, f->scale, logsumexp[row]);
            clear_masked(weights, row, block, visible);
            clear_masked(weights, half + row, block, visible);
        }
    }
    apply_weights(block_heads(block, at->backward->dqueries, at->width), weights, f->keys, block,
                  &buffers.keys);
}

void cpu_attention_backward(const Backend *backend, const AttentionBackwardArgs *a,
                            Workspace *workspace) {
    const AttentionJob at = attention_of(backend, &a->forward, a);
    KeyGradients gradients = {at.blocks, backward_block,        &at,
                              a->dkeys,  a->forward.keys.dtype, 2 * at.heads};
    take_backward_buffers(&at, &gradients.prepare_size);
    key_gradients_run(&gradients, workspace);
}
