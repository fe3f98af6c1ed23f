// Renders and tokenizes conversations in a model family's chat format, with their loss mask.
#pragma once

#include <jansson.h>

#include "io/tokenizer/tokenizer.h"

typedef struct ChatFormat ChatFormat;

// Finds the format for a value of data.chat, or returns NULL. "auto" goes by the tokenizer's chat
// template, which must be a known one. If there is no template, it goes by the added tokens.
const ChatFormat *chat_format_find(const char *name, const Tokenizer *tokenizer, Error *error);
const char *chat_format_name(const ChatFormat *format);

// Returns the stop strings, ending with NULL. Each is one added token if the tokenizer has it.
const char *const *chat_stops(const ChatFormat *format);

// Returns a Jinja chat template that makes transformers render conversations the same way.
const char *chat_template(const ChatFormat *format);

// A tokenized conversation. A zeroed struct is empty.
typedef struct {
    Tokens tokens;
    bool *loss_mask; // true for the tokens of a reply, including its stop token
} Conversation;

void conversation_free(Conversation *conversation);

// Replaces `out` with the tokens of one JSON Lines example. With `is_prompt`, the generation prompt
// takes the place of the completion or a final assistant message.
bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error);

// Saves a tokenizer for both Moxie and transformers. If `chat` is given, its template replaces the
// tokenizer's template, unless that one is known to be for the same format.
bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error);

// Copies a model's tokenizer files, if it has any, even of a kind that Moxie cannot read.
bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error);
