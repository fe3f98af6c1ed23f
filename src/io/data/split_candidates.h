// Selects candidate validation data from one dataset of a blend, evenly spaced and leaving part of
// every file for training. split.h then keeps all copies of each document on the same side.
#pragma once

#include "io/data/component.h"

// A whole conversation, or a range of a text document.
typedef struct {
    size_t component;
    int64_t document;
    Range tokens; // within the document
} SplitCandidate;

typedef struct {
    SplitCandidate *items;
    size_t count;
} SplitCandidates;

// Appends the candidates of components[index]. `count` is the number of training components.
void candidates_add(SplitCandidates *candidates, const BlendComponent *components, size_t index,
                    size_t count, DataContext *context);

// Returns, per input file, the most conversations or tokens to hold out. The caller frees it.
int64_t *held_out_limits(const BlendComponent *component, DataContext *context);
