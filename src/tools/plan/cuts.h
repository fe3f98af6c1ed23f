// The cuts in size that turn a recipe into a small proxy (see proxy.h). They come in cumulative
// levels: the number of experts is halved repeatedly, then the leading dense layers are dropped,
// then the vocabulary shrinks, and finally the widths and the sequence length shrink.
#pragma once

#include "tools/plan/largest.h"

typedef struct {
    const Draft *draft;
    const Recipe *original;
    const char *hardware;
    int64_t devices;
    ParallelSizes sizes; // of the proxy's layout
    bool maximizes_ep;   // the recipe has no parallel.ep, so use the largest valid size
    bool is_for_cpu;     // the budget is a CPU's memory, so the proxy is meant to run there
    int64_t min_experts;
    int64_t dropped_layers;    // leading dense layers to drop; the rest keep their layer kinds
    int expert_levels, levels; // the number of levels that cut only experts, and the total
} Cuts;

// Ways to save memory without changing the model.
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

// The range of layer counts with which the proxy has every kind of layer of the original.
Range cuts_layers(const Cuts *cuts, Cut cut);
