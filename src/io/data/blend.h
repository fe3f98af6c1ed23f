// Interleaves the samples of a blend's components in proportion to their weights. It does the job
// of Megatron's BlendedDataset, but computes each index instead of storing a table.
//
// The components are the leaves of a binary tree, and each node divides its samples between its
// children by Bresenham's algorithm. A component's count is therefore never further from its exact
// share than half a sample per tree level.
#pragma once

#include "config/setting.h"

typedef struct {
    int64_t *bounds; // component i has weight bounds[i + 1] - bounds[i]
    size_t components;
} Blend;

// The weights must be positive. An empty list gives a single component.
Blend blend_create(const RealList *weights);
void blend_free(Blend *blend);

double blend_share(const Blend *blend, size_t component);

// Returns the component that supplies sample `*index`, and changes `*index` to the sample's index
// within that component.
size_t blend_find(const Blend *blend, int64_t *index);
