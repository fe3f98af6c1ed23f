// Finds tokens that fit in a model's embedding, but that the model was not trained on. Many models,
// such as Qwen's, pad their vocabulary with spare rows, which added tokens then take.
#pragma once

#include "base/batch.h"
#include "io/tokenizer/tokenizer.h"
#include "run/hf/source.h"

typedef struct {
    const Tokenizer *tokenizer;
    SequenceSource samples;
    int64_t epoch; // the number of samples in one epoch
} TrainingData;

// Returns the size of the tokenizer `name`, or 0 for mock data and for the byte tokenizer. It also
// returns 0 if the tokenizer cannot be read; that error is reported when the data is opened.
int64_t count_tokens(const Recipe *recipe, const char *name);

// Returns how many tokens of data.tokenizer are missing from the tokenizer `own`, or have another
// id in it. Returns 0 if either tokenizer cannot be read or is the byte tokenizer.
int64_t count_new_tokens(const Recipe *recipe, const char *own);

// Sets `*token` to an added token that is a target in the training data, and whose row in the
// source's output head is a copy of a spare row. With a frozen head, the two rows get the same
// logit for every input, so the token cannot be learned. Sets NO_TOKEN if there is none.
bool find_unlearnable_target(WeightSource *source, const TrainingData *data, const Recipe *recipe,
                             int32_t *token, Error *error);
