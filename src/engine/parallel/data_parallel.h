// Data parallelism, among the ranks that have the same part of a parameter.
//
// A block's gradients set out for the owners of their rows as soon as the block has run, and are
// summed once the next has. With parallel.shard=optimizer that is once a step, and the owners send
// the new weights back after the update. With parallel.shard=parameters it is for every
// micro-batch, and a block's weights are gathered while the block before it runs.
#pragma once

#include "engine/model/model.h"

// One run of a block.
typedef struct {
    int64_t block;
    ParamGroup group; // the group that it may write gradients of
    bool last;        // of this block and group, in this step
    int64_t next;     // the next block to run that has weights to gather, or NO_BLOCK
} BlockCall;

enum { NO_BLOCK = -1 };

typedef struct {
    Exchange weights, gradients;
    Tensor sent, parts; // the gradient on its way, and the others' parts of the own rows
    bool accumulates;
} ParamComm;

typedef struct {
    Model *model;
    ParamComm *comms; // one for each parameter
    Tensor received;  // for the parts of one block
    int64_t reducing; // that block, or NO_BLOCK

    // For dispersed parameters. The first holds a block at each end, and the others one each.
    Tensor gathered, grad_buffers[2];
    int64_t resident[2];
    int weights_in_use, free_grads;
} DataParallel;

void data_parallel_create(DataParallel *dp, Model *model);
void data_parallel_free(DataParallel *dp);

bool data_parallel_gathers(const DataParallel *dp, int64_t block);

void data_parallel_before_block(DataParallel *dp, const BlockCall *call);
void data_parallel_after_block(DataParallel *dp, const BlockCall *call);

// After the last visit: every owner then has its rows' whole gradient.
void data_parallel_finish_grad_sync(DataParallel *dp);

// Sends the owners' rows to the other replicas: of all parameters, or of those that got a gradient.
void data_parallel_all_gather_weights(DataParallel *dp, bool all);
