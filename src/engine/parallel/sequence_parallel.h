// Sequences divided among a group of ranks, for sequence and context parallelism.
//
// Later tokens see more keys, so each sequence is cut into two runs for each rank, and rank i gets
// the i-th from its start and the i-th from its end. The tokens of a few consecutive ranks, in
// their order, are then themselves divided among those ranks in that same way. So one rule serves
// both a tensor group, whose whole is a context rank's tokens, and all the ranks of a sequence.
#pragma once

#include "engine/parallel/p2p.h"

// With a group of one, or of none, there is nothing to do.
typedef struct {
    Device *device;
    Comm *comm;
    Group group;
    int64_t sequences;
    int runs; // 2, or 1 if the sequences cannot be cut so finely
} TokenSplit;

static inline bool is_split(const TokenSplit *split) {
    return split->group.size > 1;
}

// The runs of part `index` of `parts`, without the starts.
CausalMask token_runs(int64_t seq_len, int runs, int parts, int index);

// Fills `all` from every rank's `own`. Its backward pass is tokens_reduce_scatter_into(), and the
// reverse.
void tokens_all_gather_into(const TokenSplit *split, Tensor all, Tensor own);

// The same in scratch memory, or just `own`.
Tensor tokens_all_gather(const TokenSplit *split, const char *name, Tensor own);

// own = addend + the sum of every rank's `all`, in this rank's rows. The addend is optional.
void tokens_reduce_scatter_into(const TokenSplit *split, Tensor own, Tensor all, Tensor addend);

// The same in scratch memory, or just `all`.
Tensor tokens_reduce_scatter(const TokenSplit *split, const char *name, Tensor all);

// This rank's rows of every rank's `all`, side by side: all heads of some tokens, from some heads
// of all. It is scratch memory, or just `all`.
Tensor tokens_all_to_all(const TokenSplit *split, const char *name, Tensor all);
