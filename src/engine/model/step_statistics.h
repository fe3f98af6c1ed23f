// What a step adds up besides gradients: losses, expert loads and the largest attention logits.
#pragma once

#include "engine/model/model.h"

// What the losses divide by.
typedef struct {
    int64_t targets[1 + MAX_MTP_DEPTH]; // of the next token, then of each depth
    int64_t tokens, documents;          // without padding
} BatchCounts;

// Forgets these, and the gradients.
void model_start_step(Model *model);

static inline double per(double value, int64_t count) {
    return value / (double)max_i64(count, 1);
}

// Only the total has the recipe's weights. MTP's is the mean over depths; the indexer's and the
// balance loss are sums over layers.
typedef struct {
    double total, lm, mtp, indexer, balance;
    int64_t targets; // that `lm` is the mean over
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

// Collective: over every rank's micro-batches since model_start_step().
Losses model_losses(Model *model, const BatchCounts *counts);

// Collective: makes each rank's loads and largest logits those of the whole batch.
void model_all_reduce_statistics(Model *model);

// Moves each router's bias towards an even load. Once per optimizer step, but never under LoRA.
void model_balance_routers(Model *model);

// Writes n_routed_experts counts of this step's tokens for each MoE layer. Returns how many layers.
int64_t model_expert_loads(Model *model, int64_t *loads);
