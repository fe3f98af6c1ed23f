// Conversations as tokens, in a model family's chat format.
#pragma once

#include <jansson.h>

#include "io/tokenizer/tokenizer.h"

typedef struct ChatFormat ChatFormat;

// By a value of data.chat. "auto" goes by the tokenizer's own template, which must be a known one,
// or with none by its added tokens. Returns NULL on failure.
const ChatFormat *chat_format_find(const char *name, const Tokenizer *tokenizer, Error *error);
const char *chat_format_name(const ChatFormat *format);

// The texts that end a reply, and then NULL. Each is one added token if the tokenizer has it.
const char *const *chat_stops(const ChatFormat *format);

// A Jinja template with which transformers renders a conversation the same way.
const char *chat_template(const ChatFormat *format);

// All zeros is an empty one.
typedef struct {
    Tokens tokens;
    bool *loss_mask; // for each token, whether it is a target: a reply's, or the stop that ends one
} Conversation;

void conversation_free(Conversation *conversation);

// Replaces `out` with such a line's tokens. With `prompts` they end where a reply is to begin: in
// place of the completion, or of the last message if that is a reply.
bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error);

// Writes the files from which both Moxie and transformers load it. It keeps its own chat template,
// unless there is a `chat` and that template is not known to render the same.
bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error);

// The same for a model's tokenizer, if it has one, which need not be of a kind that Moxie reads.
bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error);
