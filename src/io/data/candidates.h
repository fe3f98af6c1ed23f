// What a part would hold out if no document had a copy: a share that is spread evenly through it,
// and that leaves some of every input to train on.
#pragma once

#include "io/data/part.h"

// A conversation, or all or some of a document of text.
typedef struct {
    size_t part;
    int64_t document;
    Range tokens; // within the document
} Candidate;

// All zeros is none.
typedef struct {
    Candidate *items;
    size_t count;
} Candidates;

// Adds those of parts[index], in order. The first `count` parts are for training.
void candidates_add(Candidates *candidates, const Part *parts, size_t index, size_t count,
                    DataContext *data_context);

// For each input of the part, the most conversations or tokens of text that may be held out. The
// caller frees it.
int64_t *held_out_limits(const Part *part, DataContext *data_context);
