// Renders conversations with a chat template, and tokenizes them with their loss mask.
#pragma once

#include <jansson.h>

#include "io/tokenizer/tokenizer.h"

// A compiled chat template, with what Moxie found out about it for one tokenizer: its markers, its
// stop strings, and the shape of messages that it takes. It is immutable, so threads may share it.
typedef struct ChatFormat ChatFormat;

// `name` is a value of data.chat: "auto" for the tokenizer's own template, the name of a shipped
// template or of one of the tokenizer's named templates, or a file. Returns NULL on failure.
ChatFormat *chat_format_open(const char *name, const Tokenizer *tokenizer, Error *error);
void chat_format_close(ChatFormat *format);

// The first release guessed a shipped template for "auto", and its datasets record only that name.
// Returns `recorded` if it is that release's choice for the setting `name`, and otherwise `name`.
const char *chat_name_for_old_dataset(const char *name, const Tokenizer *tokenizer,
                                      const char *recorded);

bool chat_name_is_shipped(const char *name);
const char *chat_format_name(const ChatFormat *format);

// Returns a hash of the template's text and of the special tokens that it uses. Datasets store it.
uint64_t chat_format_fingerprint(const ChatFormat *format);

// Returns the stop strings, ending with NULL. Each is one added token if the tokenizer has it.
const char *const *chat_stops(const ChatFormat *format);

// Returns the text of the template for conversations without tools.
const char *chat_template(const ChatFormat *format);

// A tokenized conversation. A zeroed struct is empty. It has several samples if the prompt of one
// reply does not continue the text up to the reply before.
typedef struct {
    Tokens tokens;   // of all samples, end to end
    bool *loss_mask; // true for the tokens of a reply, including its stop token
    size_t *ends;    // where each sample ends in `tokens`
    size_t samples;
    struct ChatWorkspace *workspace; // memory that the next chat_encode() uses again
} Conversation;

void conversation_free(Conversation *conversation);

// Replaces `out` with the tokens of one JSON Lines example. With `is_prompt`, the generation prompt
// takes the place of the completion or a final assistant message, and there is one sample.
bool chat_encode(const ChatFormat *format, Encoder *encoder, const json_t *example, bool is_prompt,
                 Conversation *out, Error *error);

// Saves a tokenizer for both Moxie and transformers. If `chat` is given, its template replaces the
// tokenizer's.
bool tokenizer_save(const Tokenizer *tokenizer, const ChatFormat *chat, const char *folder,
                    Error *error);

// Copies a model's tokenizer files, if it has any, even of a kind that Moxie cannot read.
bool tokenizer_copy(ModelFolder *model, const char *folder, Error *error);
