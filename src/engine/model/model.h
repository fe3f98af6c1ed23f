// The whole model: embedding, layers, the depths of multi-token prediction, and the head. A rank
// declares all of it, but has weights only for its own stage's blocks.
#pragma once

#include "engine/model/attention/rope.h"
#include "engine/model/divisibility.h"
#include "engine/model/mtp.h"

// Columns of loss_sums. The next-token loss is depth 0.
enum { SUM_INDEXER, SUM_BALANCE, SUM_DEPTH_0, SUM_COUNT = SUM_DEPTH_0 + 1 + MAX_MTP_DEPTH };

typedef struct {
    const EngineSettings *settings;
    Device *device;
    Comm *comm;
    const Layout *layout;
    ParamTable params;
    size_t *block_starts; // each block's first parameter, and then their number
    Param *embedding, *head;
    Layer *layers; // the trunk's, then those of multi-token prediction
    int64_t layer_count;
    Norm final_norm;
    Mtp mtp[MAX_MTP_DEPTH]; // for each depth; they may be one and the same
    Rope rope;
    Dispatcher dispatcher; // if there are expert ranks
    Tensor loss_sums;      // F64
    double *host_loads;    // [layer_count, experts], to sum over ranks in
} Model;

// Allocates the parameters, but gives them no values. The model must not move afterwards. A recipe
// of no steps gives one that only runs forward, and has no gradients.
void model_create(Model *model, Device *device, Comm *comm, const Layout *layout,
                  const EngineSettings *settings, GradientStream stream);
void model_free(Model *model);

// This rank's share of a micro-batch.
static inline int64_t model_tokens(const Model *model) {
    return model->settings->train.micro_batch * model->settings->train.seq_len /
           model->layout->sequence.size;
}

// Whether the group gets gradients in that stage, unless it is frozen.
static inline bool group_learns(ParamGroup group, DsaPhase phase) {
    return phase != (group == GROUP_INDEXER ? PHASE_DENSE : PHASE_INDEXER_WARMUP);
}
