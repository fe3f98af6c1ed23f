// One component of a blend: a corpus, its training and validation split, and its samples. Text is
// cut into windows of train.seq_len tokens, and conversations are packed.
#pragma once

#include "io/data/excerpts.h"
#include "io/data/packing.h"

typedef struct {
    Corpus corpus;
    SequencePacking packing; // used only for conversations
    uint64_t key;            // the random key for shuffling
    bool isolates_documents; // the value of data.isolate_documents
    bool is_all_held_out;    // the component is only for validation or evaluation
    bool has_validation;     // it has separate validation files, so data.validation is ignored
    bool was_seen;           // model.weights was trained on text that could have been held out
    int64_t owner;           // the index of the training component that this one validates, or -1
    bool wraps;              // a window of text may wrap from the end of the split to its start
    // The splits, as indices of conversations or as positions of target tokens. A target's input is
    // the preceding token of the corpus, even one in the other split. `unused` is in neither split:
    // it is mostly data that would leak between training and validation.
    Ranges training, validation, unused;
    // For text too large to deduplicate up front: held-out excerpts, whose copies get no loss.
    const Excerpts *masked;
    int64_t train_tokens, held_out_tokens;
    int64_t epoch, held_out; // samples per training epoch, and in the validation split
} BlendComponent;

// Whether it is small enough to scan for duplicates at start-up, in a blend of `count` components.
bool component_is_deduplicated(const BlendComponent *component, size_t count);

// Converts a range of tokens within a document into the units of the split: the conversation's
// index, or the corpus positions of the target tokens.
Range component_units(const BlendComponent *component, int64_t document, Range tokens);

// Makes the training split from whatever is not in `validation` or `unused`, and plans the samples.
bool component_plan(BlendComponent *component, DataContext *context, Error *error);

// Plans the validation samples again for another train.seq_len, and empties the training split.
void component_replan_held_out(BlendComponent *component, DataContext *context);

void component_close(BlendComponent *component);

// `index` may exceed one epoch. Each epoch is reshuffled, and its text windows get a new offset.
void component_fetch_training(const BlendComponent *component, int64_t index, const Batch *out);
void component_fetch_held_out(const BlendComponent *component, int64_t index, const Batch *out);

// Hashes the tokens and, from data.version 2 on, the split as well.
uint64_t component_fingerprint(const BlendComponent *component, DataContext *context);

// Chooses the default train.seq_len from the data. It is at least 256, if the model allows.
int64_t choose_seq_len(const BlendComponent *components, size_t count, DataContext *context);

// The train.seq_len of the run that model.weights names, or 0 if it does not name a run.
int64_t trained_seq_len(const char *weights);
