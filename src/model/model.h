// The whole model: embedding, layers, head, and the depths of multi-token prediction.
#pragma once

#include "model/batch.h"
#include "model/loss.h"
#include "model/mtp.h"
#include "model/rope.h"

typedef struct {
    const Recipe *recipe;
    Device *device;
    ParamTable params;
    Param *embedding, *head;
    Layer *layers; // the trunk's, then those of multi-token prediction
    int64_t layer_count;
    Norm final_norm;
    Mtp mtp[MOST_MTP_DEPTH]; // for each depth; they may be one and the same
    Rope rope;
    Tensor loss_sums;     // F64
    LayerRecord *records; // the trunk's, for the micro-batch in flight
} Model;

// Allocates the parameters, but gives them no values. The model must not move afterwards.
void model_create(Model *model, Device *device, const Recipe *recipe, GradientStream stream);
void model_free(Model *model);

// Whether the group gets gradients in that stage, unless it is frozen.
static inline bool group_learns(ParamGroup group, Stage stage) {
    return stage != (group == GROUP_INDEXER ? STAGE_DENSE : STAGE_INDEXER_WARMUP);
}

// Forgets the gradients, losses and expert loads of earlier micro-batches.
void model_start_step(Model *model);

typedef struct {
    const Batch *batch;
    const BatchCounts *counts; // of the global batch, so that no split of it matters
    Stage stage;
    bool learns;   // else there is only the next-token loss, and no gradient
    bool measures; // MXFP8's numerics
    uint64_t random_key;
    int64_t first_sequence; // within the global batch
    LogitSink sink;
} MicroBatch;

void model_run(Model *model, const MicroBatch *micro);

// Only the total has the recipe's weights. MTP's is the mean over depths; the indexer's and the
// balance loss are sums over layers.
typedef struct {
    double total, lm, mtp, indexer, balance;
} Losses;

// As the metrics and the probe call them.
typedef struct {
    const char *name;
    double value;
} NamedLoss;

enum { LOSS_COUNT = 5 };

static inline NamedLoss named_loss(const Losses *l, int index) {
    return (NamedLoss[LOSS_COUNT]){{"loss", l->total},
                                   {"lm_loss", l->lm},
                                   {"mtp_loss", l->mtp},
                                   {"indexer_loss", l->indexer},
                                   {"balance_loss", l->balance}}[index];
}

// Over the micro-batches since model_start_step().
Losses model_losses(Model *model, const BatchCounts *counts);

// Moves each router's bias towards an even load. Once per optimizer step.
void model_balance_routers(Model *model);

// Writes n_routed_experts counts of this step's tokens for each MoE layer. Returns how many layers.
int64_t model_expert_loads(Model *model, int64_t *loads);
