// A conversation's text as a format writes it, with the places that no token may span.
#pragma once

#include "io/chat/messages.h"
#include "io/tokenizer/tokenizer.h"

typedef struct {
    size_t end;
    bool learned;
} Passage;

// Set `markers` and leave the rest zero.
typedef struct {
    const char *const *markers; // what only the format may write, and then NULL
    Bytes text;
    Passage *passages; // each is encoded by itself
    size_t count;
    bool learning;
} Script;

void script_free(Script *script);

// The format's own text.
void script_write(Script *script, const char *text);

// The user's text, in which a marker stays ordinary text.
void script_quote(Script *script, Phrase phrase);

// The same for a value, written as by transformers' `tojson`.
void script_quote_json(Script *script, const json_t *value);

// A string as it is, and anything else as JSON.
void script_quote_value(Script *script, const json_t *value);

// These go around what the model itself would write, learned or not, so that the mask changes no
// id.
void script_begin_reply(Script *script, bool learned);
void script_end_reply(Script *script);

// `out` must be empty.
bool script_encode(Script *script, Encoder *encoder, Tokens *tokens, bool **learned, Error *error);
