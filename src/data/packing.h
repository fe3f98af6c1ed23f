// Conversations, packed whole into sequences.
//
// Training sequences are planned by length alone: each takes the longest conversations that still
// fit, which is first-fit decreasing. Sequences with the same lengths are one pattern, so the plan
// does not grow with the data. Each epoch deals the conversations of each length out anew.
// Held-out conversations stay in their order.
#pragma once

#include "data/corpus.h"
#include "data/mapping.h"
#include "model/batch.h"

typedef struct {
    int64_t conversations, tokens, sequences;
} PackedCounts;

typedef struct {
    int64_t count, first; // the first of them, from 0
} Misfits;

// All zeros is none.
typedef struct {
    PackedCounts training, held_out;
    Misfits too_long, unlearned;
    bool divides; // those that are too long, rather than leave them out
    int64_t longest, held_out_pieces;
    Bytes patterns, slots;
    // Document numbers: those for training by length, and then those held out, once for each piece.
    // After them, where each held-out sequence starts among the latter.
    Mapping table;
} Packing;

// Holds out the last `share` of the conversations, and notes those that it cannot use. A share of 1
// loses no target: it divides the long ones. Close it whether or not this succeeds.
bool packing_open(Packing *packing, const Corpus *corpus, Intake *intake, double share,
                  Error *error);
void packing_close(Packing *packing);

void packing_fetch_training(const Packing *packing, const Corpus *corpus, uint64_t epoch_key,
                            int64_t index, const Batch *out);
void packing_fetch_held_out(const Packing *packing, const Corpus *corpus, int64_t index,
                            const Batch *out);

// From token `first` to the sequence's end.
void pad_sequence(const Batch *out, int64_t first);
