// A conversation's text as a format writes it, with the places that no token may span.
#pragma once

#include "io/chat/messages.h"
#include "io/tokenizer/tokenizer.h"

typedef struct {
    size_t end;
    bool has_loss;
} RenderedSpan;

// Set `markers` and leave the rest zero.
typedef struct {
    const char *const *markers; // what only the format may write, and then NULL
    Bytes text;
    RenderedSpan *spans; // each is encoded by itself
    size_t count;
    bool has_loss;
} Rendering;

void rendering_free(Rendering *rendering);

// The format's own text.
void render_literal(Rendering *rendering, const char *text);

// The user's text, in which a marker stays ordinary text.
void render_content(Rendering *rendering, StringView view);

// The same for a value, written as by transformers' `tojson`.
void render_json(Rendering *rendering, const json_t *value);

// A string as it is, and anything else as JSON.
void render_value(Rendering *rendering, const json_t *value);

// These go around what the model itself would write, learned or not, so that the mask changes no
// id.
void render_begin_reply(Rendering *rendering, bool has_loss);
void render_end_reply(Rendering *rendering);

// `out` must be empty.
bool rendering_encode(Rendering *rendering, Encoder *encoder, Tokens *tokens, bool **has_loss,
                      Error *error);
