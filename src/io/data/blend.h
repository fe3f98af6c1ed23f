// Interleaves endless parts in exact proportions, with no table.
//
// The parts are the leaves of a binary tree. Each node deals the sequences that reach it to its two
// halves as evenly as a line is drawn on a grid. So after any number of sequences, each part is
// within half a sequence, for each level of the tree, of its share.
#pragma once

#include "config/setting.h"

typedef struct {
    int64_t *bounds; // part i has the weight bounds[i + 1] - bounds[i]
    size_t components;
} Blend;

// The weights are above 0. Without any, there is one part.
Blend blend_create(const RealList *weights);
void blend_free(Blend *blend);

double blend_share(const Blend *blend, size_t component);

// The part that gives sequence `*index`, which becomes the number of those that it gave before.
size_t blend_find(const Blend *blend, int64_t *index);
