// What a model's folder says about generating with it.
#pragma once

#include "config/recipe.h"
#include "io/tokenizer/tokenizer.h"
#include "run/infer/sampling.h"

enum { MAX_NEW_TOKENS = 1 << 20 };

typedef struct {
    Tokens stop_ids;
    StringList stop_texts;
    bool samples;
    Sampling sampling; // for when it samples
    double repetition_penalty;
    int64_t max_tokens;
} Defaults;

// With `only_stop_ids`, the rest are Moxie's own. Free them whether or not this succeeds.
bool defaults_read(Defaults *defaults, const Recipe *recipe, const Tokenizer *tokenizer,
                   bool only_stop_ids, const Notes *notes, Error *error);
void defaults_free(Defaults *defaults);
