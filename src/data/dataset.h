// Training and validation sequences. Sequence n is a function of the seed and n, so the position in
// the data is a single number, and any rank can fetch any sequence.
#pragma once

#include "config/recipe.h"
#include "data/corpus.h"
#include "data/source.h"
#include "tokenizer/chat.h"

typedef struct {
    const Tokenizer *tokenizer;
    const ChatFormat *chat; // NULL unless there are conversations
    Corpus corpus; // empty for mock data
    int64_t seq_len, vocab_size;
    int64_t train_tokens; // the rest of the corpus is held out
    int64_t validation_sequences;
    uint64_t key, fingerprint;
} Dataset;

// Close it whether or not this succeeds.
bool dataset_open(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error);

// The same, but dataset_validation() is then all the data, once and in order, with the last
// sequence padded. There is nothing to train on.
bool dataset_open_whole(Dataset *dataset, const Recipe *recipe, const Notes *notes, Error *error);
void dataset_close(Dataset *dataset);

// Endless. Each epoch cuts the text at a new offset, and visits every window once in a new order.
SequenceSource dataset_training(const Dataset *dataset);
SequenceSource dataset_validation(const Dataset *dataset);
