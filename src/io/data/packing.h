// Conversations, packed whole into sequences.
//
// Training sequences are planned by length alone: each takes the longest conversations that still
// fit, which is first-fit decreasing. Sequences with the same lengths are one pattern, so the plan
// does not grow with the data. Each epoch deals the conversations of each length out anew.
// Held-out conversations stay in their order.
#pragma once

#include "base/batch.h"
#include "base/bytes.h"
#include "io/data/corpus.h"
#include "io/data/ranges.h"

typedef struct {
    int64_t conversations, tokens, sequences;
} PackedCounts;

typedef struct {
    int64_t count, first; // the first of them, from 0
} ConversationCount;

// All zeros is none.
typedef struct {
    const Corpus *corpus;
    int64_t seq_len;
    PackedCounts training, held_out;
    ConversationCount too_long, without_reply;
    bool splits_long, truncates; // those that are too long, rather than leave them out
    int64_t usable, longest, held_out_pieces;
    Bytes patterns, slots;
    // Document numbers: those for training by length, and then those held out, once for each piece.
    // After them, where each held-out sequence starts among the latter.
    Mapping table;
} SequencePacking;

// Of so many conversations, the most that are left out for their length unless data.too_long is
// set.
static inline int64_t max_dropped(int64_t conversations) {
    return conversations / 20;
}

// Counts the conversations that can be used, notes the others, and refuses to lose too many. With
// `divides` all are to be held out, and no target is lost. Close it whether or not this succeeds.
bool packing_open(SequencePacking *packing, const Corpus *corpus, DataContext *context,
                  bool splits_long, Error *error);

// The places that a conversation takes in sequences, or 0 if it cannot be used.
int64_t packing_length(const SequencePacking *packing, DataContext *context, int64_t document);

// Packs the usable conversations among those documents, in place of any earlier plan.
void packing_plan(SequencePacking *packing, DataContext *context, const Ranges *training,
                  const Ranges *held_out);
void packing_close(SequencePacking *packing);

void packing_fetch_training(const SequencePacking *packing, uint64_t epoch_key, int64_t index,
                            const Batch *out);
void packing_fetch_held_out(const SequencePacking *packing, int64_t index, const Batch *out);

// From token `first` to the sequence's end.
void pad_sequence(const Batch *out, int64_t first);
