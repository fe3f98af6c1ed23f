// One micro-batch's way through some consecutive blocks of the model, and back.
#pragma once

#include "base/batch.h"
#include "engine/model/loss.h"
#include "engine/model/step_statistics.h"

// What is the same for every micro-batch of a global batch.
typedef struct {
    BatchCounts counts; // of the global batch, so that no split of it matters
    DsaPhase phase;
    bool learns;   // else there is only the next-token loss, and no gradient
    bool measures; // MXFP8's numerics
    uint64_t random_key;
    LogitSink sink;
} StepContext;

static inline bool step_runs_backward(const StepContext *step) {
    return step->learns && group_learns(GROUP_MAIN, step->phase);
}

// What one block hands to the next. With D depths of multi-token prediction:
typedef enum {
    STAGE_HIDDEN,         // F32 [T, d]; or after the ending the head's inputs, [(1 + D) * T, d]
    STAGE_SELECTION,      // for a layer that shares an earlier indexer
    STAGE_MTP_EMBEDDINGS, // [D * T, d]: the embeddings of each depth's tokens, so that only one
                          // stage needs the table
    STAGE_TENSOR_COUNT,
} StageTensor;

typedef struct {
    Tensor parts[STAGE_TENSOR_COUNT];
} StageTensors;

// The shapes of what enters a block. A part with no rows is not needed.
StageTensors stage_tensors_before(const Model *model, const StepContext *step, int64_t block);

// Going back there is one tensor, [(1 + D) * T, d], which each block changes in place: the gradient
// of the hidden state and then those of the later embeddings; or those of the head's inputs.
Tensor stage_gradient_shape(const Model *model, const StepContext *step);

typedef struct {
    Model *model;
    const StepContext *step;
    Range blocks;
    Pass pass;
    StageTensors tensors;
    Tensor ids[1 + MAX_MTP_DEPTH], targets[1 + MAX_MTP_DEPTH];
    LayerRecord *layers; // the caller's, with room for one a block
    Tensor trunk_output;
    MtpRecord depths[MAX_MTP_DEPTH];
} MicroBatch;

// The batch is not needed afterwards. `first_sequence` is its place in the global batch.
void micro_batch_begin(MicroBatch *micro_batch, Model *model, const StepContext *step, Range blocks,
                       const Batch *batch, int64_t first_sequence);

// Only GROUP_INDEXER gets gradients going forward, and only GROUP_MAIN going back.
void micro_batch_forward(MicroBatch *micro_batch, int64_t block);
void micro_batch_backward(MicroBatch *micro_batch, int64_t block, Tensor gradient);
