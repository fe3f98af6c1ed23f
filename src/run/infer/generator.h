// Continues prompts with a trained model, on one rank.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"
#include "engine/model/decoder.h"
#include "engine/step/engine.h"
#include "io/tokenizer/tokenizer.h"
#include "run/infer/sampling.h"

// It must not move once opened.
typedef struct {
    Engine engine;
    Decoder decoder;
    const Tokenizer *tokenizer;
    float *logits;
} Generator;

// With room for sequences of `capacity` tokens. Close it whether or not this succeeds.
bool generator_open(Generator *generator, Recipe *recipe, const Tokenizer *tokenizer,
                    int64_t capacity, Job *job, const Notes *notes, Error *error);
void generator_close(Generator *generator);

typedef struct {
    const Tokens *prompt; // not empty
    int64_t most_tokens;
    Sampling sampling;
    uint64_t key;            // of its random draws
    const StringList *stops; // texts that end it

    // Optional. Is given the text as soon as it cannot be part of a stop.
    void (*show)(void *context, const char *text, size_t size);
    void *context;

    Tokens stop_ids;
    double repetition_penalty; // 0 or 1 for none
} Request;

typedef struct {
    Tokens tokens; // with those of the stop
    char *text;    // without the stop; it need not be UTF-8
    size_t size;
    bool stopped; // else it ran out of tokens
} Completion;

// Free the completion in any case.
bool generator_complete(Generator *generator, const Request *request, Completion *completion,
                        Error *error);
void completion_free(Completion *completion);
