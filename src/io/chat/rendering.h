// The rendered text of a conversation, in spans that are tokenized separately and have a loss flag.
#pragma once

#include "io/chat/messages.h"
#include "io/tokenizer/tokenizer.h"

typedef struct {
    size_t end;
    bool has_loss;
} RenderedSpan;

// To initialize this, set `markers` and zero the other fields.
typedef struct {
    const char *const *markers; // special tokens that only the format may write, ending with NULL
    Bytes text;
    RenderedSpan *spans;
    size_t count;
    bool has_loss;
} Rendering;

void rendering_free(Rendering *rendering);

// Appends the format's own text, which may contain special tokens.
void render_literal(Rendering *rendering, const char *text);

// Appends text from the data. A marker in it is tokenized as plain text, not as a special token.
void render_content(Rendering *rendering, StringView view);

// Like render_content(), for a JSON value that is written as transformers' `tojson` writes it.
void render_json(Rendering *rendering, const json_t *value);

// Like render_content() for a string, and like render_json() for any other value.
void render_value(Rendering *rendering, const json_t *value);

// Call these around every reply, even one without loss, so that masking never changes token ids.
void render_begin_reply(Rendering *rendering, bool has_loss);
void render_end_reply(Rendering *rendering);

// Tokenizes the text into the empty list `tokens`, and reallocates `*has_loss` to hold the mask.
bool rendering_encode(Rendering *rendering, Encoder *encoder, Tokens *tokens, bool **has_loss,
                      Error *error);
