// The ever deeper cuts by which a recipe becomes a proxy. Each rung adds to those before: the
// experts are halved, again and again; few dense layers are left; the vocabulary shrinks; and only
// then do the widths, with the sequence.
#pragma once

#include "tools/plan/plan.h"

typedef struct {
    int64_t parameters; // 0 for any number
    bool memory;        // whether it must fit the hardware
    const Hardware *hardware;
    const char *hardware_name; // for the recipe; NULL for the machine that it runs on
    int64_t devices;           // 0 for the fewest that the command line's layout needs
} Budget;

typedef struct {
    const Draft *draft;
    const Recipe *original;
    const char *hardware;
    int64_t devices;
    ParallelSizes sizes;  // of the proxy's layout
    bool spreads_experts; // over as many ranks as divide them, since the recipe has no parallel.ep
    bool is_for_cpu;      // by a budget of memory, so that it is meant to run there
    int64_t min_experts;
    int64_t dropped_layers; // leading dense ones that can go without changing the patterns
    int expert_levels, levels;
} Cuts;

// Ways to save memory that leave the model alone.
typedef enum { SAVING_NONE, SAVING_RECOMPUTE, SAVING_SHORT_SEQUENCES, SAVING_COUNT } MemorySaving;

typedef struct {
    bool reshapes; // else the model stays whole, layers and all
    int level;
    MemorySaving saving;
} Cut;

// The recipe's train.seq_len, or if that is open, one that suits the whole model.
int64_t cuts_whole_length(const Recipe *original);

// `original` is the draft's recipe, with that length. Both must outlast the result.
Cuts cuts_prepare(const Draft *draft, const Recipe *original, const Budget *budget);

// All but the number of layers.
Draft cuts_draft(const Cuts *cuts, Cut cut);

// The numbers of layers that have every kind of layer.
Range cuts_layers(const Cuts *cuts, Cut cut);
