// Renders conversations with a chat template, and tokenizes them with their loss mask.
#pragma once

#include <jansson.h>

#include "io/tokenizer/tokenizer.h"

// A compiled chat template, with what Moxie found out about it for one tokenizer: the special
// tokens that delimit turns (its markers, such as <|user|>), the strings that end a reply (its
// stops), and the form in which it expects messages. It is immutable, so threads may share it.
typedef struct ChatFormat ChatFormat;

// `name` is a value of data.chat: "auto" for the tokenizer's own template, the name of a shipped
// template or of one of the tokenizer's named templates, or a file. Returns NULL on failure.
ChatFormat *chat_format_open(const char *name, const Tokenizer *tokenizer, Error *error);
void chat_format_close(ChatFormat *format);

// For data.chat=auto, the first release guessed one of the shipped templates, and a dataset that it
// prepared records only the name of that template. Given that name as `recorded` and the value of
// data.chat as `name`, this returns `recorded` if the first release would guess it for this
// tokenizer. Otherwise it returns `name`.
const char *chat_name_for_old_dataset(const char *name, const Tokenizer *tokenizer,
                                      const char *recorded);

// Returns whether a value of data.chat is "auto", a family, or the name of a shipped template.
bool chat_name_is_shipped(const char *name);
const char *chat_format_name(const ChatFormat *format);

// Returns a hash of the template's text and of the special tokens that it uses. Datasets store it.
uint64_t chat_format_fingerprint(const ChatFormat *format);

// Returns the stop strings, ending with NULL. A stop string is encoded as one token if it is among
// the tokenizer's added tokens, and otherwise as ordinary text.
const char *const *chat_stops(const ChatFormat *format);

// Returns the text of the template for conversations without tools.
const char *chat_template(const ChatFormat *format);

// A tokenized conversation. A zeroed struct is empty. A conversation is usually one training
// sample. A new sample starts wherever the prompt for a reply does not begin with the tokens of the
// current sample, as when the template drops the reasoning of earlier turns.
typedef struct {
    Tokens tokens;   // of all samples, end to end
    bool *loss_mask; // true for the tokens of a reply, including its stop token
    size_t *ends;    // where each sample ends in `tokens`
    size_t samples;
    struct ChatWorkspace *workspace; // buffers that the next chat_encode() reuses
} Conversation;

void conversation_free(Conversation *conversation);

// Replaces `out` with the tokens of one JSON Lines example. With `is_prompt`, the result is one
// sample to generate from: the completion or the final assistant message is left out, and the text
// ends with the template's generation prompt.
bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error);

// Saves a tokenizer for both Moxie and transformers. If `chat` is given, its template replaces the
// tokenizer's.
bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error);

// Copies a model's tokenizer files, if it has any, even of a kind that Moxie cannot read.
bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error);
