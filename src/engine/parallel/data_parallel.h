// Data parallelism: the gradient reduce-scatter and the weight all-gather, one block at a time. A
// block is a layer, the embedding, the final norm with multi-token prediction, or the LM head. A
// block's reduce-scatter starts after its backward pass, and runs while the next block computes.
//
// With parallel.shard=optimizer (ZeRO-1), gradients are reduce-scattered after the last
// micro-batch, and weights are all-gathered after the optimizer step. With
// parallel.shard=parameters (FSDP, or ZeRO-3), both happen for every micro-batch, and each block's
// weights are prefetched while the previous block runs.
#pragma once

#include "engine/model/model.h"

// One forward or backward pass of a block, for one micro-batch.
typedef struct {
    int64_t block;
    ParamGroup group; // the parameter group whose gradients this pass may write
    bool last;        // whether this is the step's last micro-batch
    int64_t next;     // the next block whose weights FSDP must all-gather, or NO_BLOCK
} BlockPass;

enum { NO_BLOCK = -1 };

typedef struct {
    Exchange weights, gradients;
    Tensor sent, parts; // the local gradient, and the other ranks' gradients of this rank's shard
    bool accumulates;   // add the result to the shard's gradient from earlier micro-batches
} ParamComm;

typedef struct {
    Model *model;
    ParamComm *comms; // one for each parameter
    Tensor received;  // the receive buffer for one block's reduce-scatter
    int64_t reducing; // the block whose reduce-scatter is in progress, or NO_BLOCK

    // FSDP's double buffers. `gathered` holds two blocks' weights, one at each end, and `resident`
    // names those blocks. Each of `grad_buffers` holds one block's unsharded gradients.
    Tensor gathered, grad_buffers[2];
    int64_t resident[2];
    // Each is 0 or 1: the end of `gathered` that the running block uses, and the index of the
    // buffer in `grad_buffers` that no reduce-scatter is reading.
    int weights_in_use, free_grads;
} DataParallel;

void data_parallel_create(DataParallel *dp, Model *model);
void data_parallel_free(DataParallel *dp);

// Whether the block has FSDP-sharded weights.
bool data_parallel_gathers(const DataParallel *dp, int64_t block);

void data_parallel_before_block(DataParallel *dp, const BlockPass *call);
void data_parallel_after_block(DataParallel *dp, const BlockPass *call);

// Waits for the last reduce-scatter. Each rank then has the complete gradient of its shards.
void data_parallel_finish_grad_sync(DataParallel *dp);

// ZeRO-1's weight all-gather. It covers every parameter if `all` is true, and otherwise only those
// that got a gradient in this step. It first updates the last pipeline stage's copy of a tied
// embedding.
void data_parallel_all_gather_weights(DataParallel *dp, bool all);
