// A corpus as sequences: windows on its text, or its conversations packed.
#pragma once

#include "io/data/excerpts.h"
#include "io/data/packing.h"

typedef struct {
    Corpus corpus;
    SequencePacking packing; // of conversations
    uint64_t key;
    bool isolates_documents; // data.isolate_documents
    bool is_all_held_out;    // all of it is held out
    bool has_validation;     // other files are held out in place of a share of it
    bool was_seen;           // the starting weights were trained on some of what it would hold out
    int64_t owner;           // of validation files: the part that they are for, or -1
    bool wraps;              // an epoch of text goes round from its end to its start
    // Numbers of conversations, or of the tokens of text that are targets. A token's input is the
    // one before it in the corpus, whichever side that is on. The unused are copies of validation
    // files'.
    Ranges training, validation, unused;
    // Of text that is too large to search for copies of what is held out: they get no loss instead.
    const Excerpts *masked;
    int64_t train_tokens, held_out_tokens;
    int64_t epoch, held_out; // in sequences
} BlendComponent;

// Whether it is small enough to be read through at start-up, as one of `count` parts of a blend.
bool component_is_searched(const BlendComponent *component, size_t count);

// Converts a range of tokens within a document into the units of the split: the conversation's
// index, or the corpus positions of the target tokens.
Range component_units(const BlendComponent *component, int64_t document, Range tokens);

// Once `validation` and `unused` are chosen: trains on the rest, and plans the sequences of both.
bool component_plan(BlendComponent *component, DataContext *context, Error *error);

// Plans the same held-out data for another train.seq_len. There is then nothing to train on.
void component_replan_held_out(BlendComponent *component, DataContext *context);

void component_close(BlendComponent *component);

// Endless. Each epoch has a new order, and cuts text at a new offset.
void component_fetch_training(const BlendComponent *component, int64_t index, const Batch *out);
void component_fetch_held_out(const BlendComponent *component, int64_t index, const Batch *out);

// Of the tokens, and since data.version 2 also of which are held out.
uint64_t component_fingerprint(const BlendComponent *component, DataContext *context);

// For training on the parts, or evaluating them. It is at least 256, if the model's context is.
int64_t choose_seq_len(const BlendComponent *components, size_t count, DataContext *context);

// The train.seq_len of the run that model.weights names, or 0 if it names none.
int64_t trained_seq_len(const char *weights);
