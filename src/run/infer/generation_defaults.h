// The defaults for generation that a model's folder sets: stop tokens, sampling and length.
#pragma once

#include "config/recipe.h"
#include "io/tokenizer/tokenizer.h"
#include "run/infer/sampling.h"

enum { MAX_NEW_TOKENS = 1 << 20 };

typedef struct {
    Tokens stop_ids;
    StringList stop_texts;
    bool samples;            // the config's do_sample
    SamplingParams sampling; // used if `samples` is set
    double repetition_penalty;
    int64_t max_tokens;
} GenerationDefaults;

// With `only_stop_ids`, only `stop_ids` is read from the model, and the other fields get Moxie's
// defaults. Call defaults_free() even if this fails.
bool defaults_read(GenerationDefaults *defaults, const Recipe *recipe, const Tokenizer *tokenizer,
                   bool only_stop_ids, const Notes *notes, Error *error);
void defaults_free(GenerationDefaults *defaults);
