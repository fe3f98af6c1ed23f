// Tokenizes a conversation's prompts and replies, and joins them into as few samples as possible.
#pragma once

#include "io/chat/format.h"
#include "io/chat/rendered.h"

// A position in the current sample from which tokenizing can start afresh, such as a marker.
typedef struct {
    size_t offset, end; // the bytes of the token that starts there
    size_t token;
} Restart;

// To initialize this, zero it and call samples_begin().
typedef struct {
    const Markers *markers;
    Encoder *encoder;
    Conversation *out;
    size_t mask_capacity;
    size_t first;        // the current sample's first token
    RenderedBuffer text; // of the current sample
    Bytes restarts;      // its Restart structs, in order
    Tokens fresh;
} SampleBuilder;

void samples_begin(SampleBuilder *builder, const Markers *markers, Encoder *encoder,
                   Conversation *out);
void samples_end(SampleBuilder *builder);
void samples_free(SampleBuilder *builder);

// Makes the current sample end with exactly the tokens that `prompt` has when it is encoded whole.
// It starts a new sample if the current one is not a prefix of those tokens.
bool samples_add_prompt(SampleBuilder *builder, Rendered prompt, Error *error);

// Appends text to the current sample, without changing the tokens that the sample has.
bool samples_append(SampleBuilder *builder, Rendered text, bool has_loss, Error *error);

// Appends the tokens that `text` has when it is encoded alone, as the first release did.
bool samples_append_alone(SampleBuilder *builder, Rendered text, bool has_loss, Error *error);
