// Training and validation sequences. Sequence n is a function of the seed and n, so the position in
// the data is a single number, and any rank can fetch any sequence.
#pragma once

#include "base/batch.h"
#include "io/data/blend.h"
#include "io/data/seen.h"

typedef struct {
    const Tokenizer *tokenizer;
    const ChatFormat *chat; // NULL unless data.path has conversations
    // One for each of data.weights, or else one for all of data.path. Mock data has none. After
    // them come `validation_count` more, of the files that are held out.
    BlendComponent *components;
    size_t component_count, validation_count;
    Excerpts *held_out; // see Part
    SeenData seen;      // by the starting weights
    Blend blend;
    int64_t *validation_bounds; // where each part's validation sequences start, and then their end
    int64_t vocab_size, validation_sequences;
    uint64_t key, fingerprint;
} Dataset;

// What needs tokenizing is prepared, unless the cache has it. While that or any other long work
// goes on, notes come well within parallel.timeout. Close the dataset whether or not this succeeds.
// If train.seq_len is open, this chooses it.
bool dataset_open(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error);

// The same, but dataset_validation() is then all the data, once and in order, with the last
// sequence padded and long conversations divided. There is nothing to train on.
bool dataset_open_whole(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error);

// What the run at model.weights held out, in sequences of this recipe's length. There is nothing to
// train on.
bool dataset_open_held_out(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error);

// dataset_open() in two steps, of which the first depends on neither the model nor the sequences.
bool dataset_open_documents(Dataset *dataset, const Recipe *recipe, const Notes *notes,
                            Error *error);
bool dataset_split(Dataset *dataset, Recipe *recipe, const Notes *notes, Error *error);

// These fail unless there are files to read; for the second, mock data will do.
bool dataset_check_named(const Recipe *recipe, Error *error);
bool dataset_check_source(const Recipe *recipe, Error *error);

// Records in the run's folder what its weights will have seen, for the runs that start from them.
bool dataset_record_seen(const Dataset *dataset, const Recipe *recipe, const Notes *notes,
                         Error *error);

void dataset_close(Dataset *dataset);

// Fails if this process has fetched a bad id, which in a large dataset opening may not find.
bool dataset_check_reads(const Dataset *dataset, Error *error);

typedef struct {
    int64_t train_tokens, held_out_tokens, conversations, held_out_conversations;
} DatasetCounts;

DatasetCounts dataset_counts(const Dataset *dataset); // over all parts

// The training sequences of one pass over the data; 0 for mock data. A pass over a blend ends when
// the part with the largest weight has been read once, or of several such parts the longest.
int64_t dataset_epoch(const Dataset *dataset);

SequenceSource dataset_training(const Dataset *dataset); // endless
SequenceSource dataset_validation(const Dataset *dataset);
