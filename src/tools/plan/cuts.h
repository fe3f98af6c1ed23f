// The size reductions ("cuts") that turn a recipe into a proxy, which is a smaller model with the
// same structure (see proxy.h). Cuts are numbered in levels, and each level includes the cuts of
// the levels before it. The first levels each halve the number of experts. The next drops leading
// dense layers, and the next shrinks the vocabulary. The remaining levels shrink the widths (the
// hidden size, MLP sizes and heads) and the sequence length.
#pragma once

#include "tools/plan/largest.h"

typedef struct {
    const Draft *draft;
    const Recipe *original;
    const char *hardware;
    int64_t devices;
    ParallelSizes sizes; // the proxy's parallel sizes
    bool maximizes_ep;   // the recipe has no parallel.ep, so use the largest valid size
    bool is_for_cpu;     // the budget is a CPU's memory, so the proxy is meant to run there
    int64_t min_experts;
    int64_t dropped_layers;    // leading dense layers to drop; the rest keep their layer kinds
    int expert_levels, levels; // the number of levels that cut only experts, and the total
} Cuts;

// Ways to save memory without changing the model. Each includes the ones before it.
typedef enum { SAVING_NONE, SAVING_RECOMPUTE, SAVING_SHORT_SEQUENCES, SAVING_COUNT } MemorySaving;

typedef struct {
    bool shrinks_model; // if false, the model is unchanged, including its number of layers
    int level;
    MemorySaving saving;
} Cut;

// Returns the recipe's train.seq_len, or if that is not set, a length that suits the full model.
int64_t cuts_full_seq_len(const Recipe *original);

// `original` is loaded from `draft`, with cuts_full_seq_len() applied. Both must outlive the Cuts.
Cuts cuts_prepare(const Draft *draft, const Recipe *original, const Budget *budget);

// Applies the cut to a copy of the draft. The caller still has to choose the number of layers.
Draft cuts_draft(const Cuts *cuts, Cut cut);

// Returns the layer counts that the proxy may have. The lowest is the fewest layers that still
// include every kind of layer in the original: dense or MoE, with or without a DSA indexer.
Range cuts_layers(const Cuts *cuts, Cut cut);
