// Sequence packing: fits whole conversations into samples of train.seq_len tokens.
//
// Training samples are packed first-fit decreasing, by length alone. The plan stores each distinct
// list of conversation lengths (a pattern) once, so it does not grow with the data. Each epoch
// shuffles the conversations of equal length among the samples. Validation conversations are packed
// in order.
#pragma once

#include "base/batch.h"
#include "base/bytes.h"
#include "io/data/corpus.h"
#include "io/data/ranges.h"

typedef struct {
    int64_t conversations; // those that have at least one usable document
    int64_t documents;     // a conversation may be several documents; see corpus_continues()
    int64_t tokens, sequences;
} PackedCounts;

typedef struct {
    int64_t count, first; // the number of conversations, and the index of the first
} ConversationCount;

typedef struct {
    const Corpus *corpus;
    int64_t seq_len;
    PackedCounts training, held_out;
    ConversationCount too_long, without_reply;
    bool splits_long, truncates; // split or truncate long conversations instead of dropping them
    int64_t continuations;       // the documents for which corpus_continues() is true
    int64_t usable, longest, held_out_pieces;
    Bytes patterns, slots;
    // An int64 array: the training documents sorted by length, then the validation documents (once
    // per piece of a split conversation), then the index at which each validation sample starts.
    Mapping table;
} SequencePacking;

// Returns how many conversations may be dropped as too long when data.too_long is not set.
static inline int64_t max_dropped(int64_t conversations) {
    return conversations / 20;
}

// Counts the usable conversations, reports the unusable ones, and fails if too many would be
// dropped. With `splits_long` (for evaluation), long conversations are split instead of dropped.
// Close the packing even after a failure.
bool packing_open(SequencePacking *packing, const Corpus *corpus, DataContext *context,
                  bool splits_long, Error *error);

// Returns how many tokens a conversation occupies when packed, or 0 if it is unusable.
int64_t packing_length(const SequencePacking *packing, DataContext *context, int64_t document);

// Packs the usable conversations of both splits, replacing any earlier plan.
void packing_plan(SequencePacking *packing, DataContext *context, const Ranges *training,
                  const Ranges *held_out);
void packing_close(SequencePacking *packing);

void packing_fetch_training(const SequencePacking *packing, uint64_t epoch_key, int64_t index,
                            const Batch *out);
void packing_fetch_held_out(const SequencePacking *packing, int64_t index, const Batch *out);

// Pads the sample from token `first` to its end.
void pad_sequence(const Batch *out, int64_t first);
