// What a part would hold out if no document had a copy: a share that is spread evenly through it,
// and that leaves some of every input to train on.
#pragma once

#include "io/data/component.h"

// A conversation, or all or some of a document of text.
typedef struct {
    size_t component;
    int64_t document;
    Range tokens; // within the document
} SplitCandidate;

// All zeros is none.
typedef struct {
    SplitCandidate *items;
    size_t count;
} SplitCandidates;

// Adds those of parts[index], in order. The first `count` parts are for training.
void candidates_add(SplitCandidates *candidates, const BlendComponent *components, size_t index,
                    size_t count, DataContext *context);

// For each input of the part, the most conversations or tokens of text that may be held out. The
// caller frees it.
int64_t *held_out_limits(const BlendComponent *component, DataContext *context);
