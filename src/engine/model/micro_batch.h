// One micro-batch's way through some consecutive blocks of the model, and back.
#pragma once

#include "engine/model/loss.h"
#include "engine/model/step_statistics.h"

// What is the same for every micro-batch of a global batch.
typedef struct {
    BatchCounts counts; // of the global batch, so that no split of it matters
    Stage stage;
    bool learns;   // else there is only the next-token loss, and no gradient
    bool measures; // MXFP8's numerics
    uint64_t random_key;
    LogitSink sink;
} Errand;

static inline bool errand_goes_back(const Errand *errand) {
    return errand->learns && group_learns(GROUP_MAIN, errand->stage);
}

// What one block hands to the next. With D depths of multi-token prediction:
typedef enum {
    FLOW_HIDDEN,    // F32 [T, d]; or after the ending the head's inputs, [(1 + D) * T, d]
    FLOW_SELECTION, // for a layer that shares an earlier indexer
    FLOW_LATER,     // [D * T, d]: the embeddings of each depth's tokens, so that only one stage
                    // needs the table
    FLOW_PARTS,
} FlowPart;

typedef struct {
    Tensor parts[FLOW_PARTS];
} Flow;

// The shapes of what enters a block. A part with no rows is not needed.
Flow flow_before(const Model *model, const Errand *errand, int64_t block);

// Going back there is one tensor, [(1 + D) * T, d], which each block changes in place: the gradient
// of the hidden state and then those of the later embeddings; or those of the head's inputs.
Tensor flow_gradient_shape(const Model *model, const Errand *errand);

typedef struct {
    Model *model;
    const Errand *errand;
    Stretch blocks;
    Pass pass;
    Flow flow;
    Tensor ids[1 + MOST_MTP_DEPTH], targets[1 + MOST_MTP_DEPTH];
    LayerRecord *layers; // the caller's, with room for one a block
    Tensor trunk_output;
    MtpRecord depths[MOST_MTP_DEPTH];
} Flight;

// The batch is not needed afterwards. `first_sequence` is its place in the global batch.
void flight_begin(Flight *flight, Model *model, const Errand *errand, Stretch blocks,
                  const Batch *batch, int64_t first_sequence);

// Only GROUP_INDEXER gets gradients going forward, and only GROUP_MAIN going back.
void flight_forward(Flight *flight, int64_t block);
void flight_backward(Flight *flight, int64_t block, Tensor gradient);
