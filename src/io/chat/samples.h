// Tokenizes a conversation's prompts and replies, and joins them into as few samples as possible.
#pragma once

#include "io/chat/format.h"
#include "io/chat/rendered.h"

// A position in the current sample at which the text can be cut without changing its tokens, such
// as the start of a marker. When text is appended, only the text from the last such position on has
// to be tokenized again.
typedef struct {
    size_t offset, end; // the byte range of the token that starts at this position
    size_t token;       // the index of that token in the sample
} Restart;

// To initialize this, zero it and call samples_begin().
typedef struct {
    const Markers *markers;
    Encoder *encoder;
    Conversation *out;
    size_t mask_capacity;
    size_t first;        // the index in `out` of the current sample's first token
    RenderedBuffer text; // the text of the current sample
    Bytes restarts;      // the current sample's Restart structs, in order
    Tokens fresh;        // the tokens of the text that was encoded last
} SampleBuilder;

void samples_begin(SampleBuilder *builder, const Markers *markers, Encoder *encoder,
                   Conversation *out);
void samples_end(SampleBuilder *builder);
void samples_free(SampleBuilder *builder);

// Extends the current sample so that it has exactly the tokens of `prompt`, as if `prompt` were
// encoded in one piece. If the current sample is not a prefix of those tokens, this ends it and
// starts a new sample.
bool samples_add_prompt(SampleBuilder *builder, Rendered prompt, Error *error);

// Appends text to the current sample, without changing the tokens that the sample has.
bool samples_append(SampleBuilder *builder, Rendered text, bool has_loss, Error *error);

// Appends the tokens that `text` has when it is encoded alone, as the first release did.
bool samples_append_alone(SampleBuilder *builder, Rendered text, bool has_loss, Error *error);
