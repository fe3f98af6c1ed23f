// Tokenizes the prompts for generation, which are plain text or conversations.
#pragma once

#include "config/recipe.h"
#include "io/chat/chat.h"

typedef struct {
    Tokens tokens;
    bool is_chat;
} Prompt;

// The caller sets the first four fields, and leaves the others zero.
typedef struct {
    Encoder *encoder;
    const char *chat_name; // data.chat
    int64_t vocab_size;
    const DataSettings *data; // for reading rows, or NULL to ignore every unknown key

    ChatFormat *chat; // set when the first conversation is added
    Prompt *items;
    size_t count, longest; // `longest` is the most tokens in any prompt
} Prompts;

// Adds plain text. An empty text becomes the token that starts a document, such as BOS.
bool prompts_add_text(Prompts *prompts, const char *text, Error *error);

// Adds a conversation of one user message. `system` is an optional system message.
bool prompts_add_user_message(Prompts *prompts, const char *system, const char *question,
                              bool thinks, Error *error);

// Adds a file of rows. A row's `text` is continued, and its `messages` or `prompt` is answered.
// A final assistant reply, as in training data, is left out.
bool prompts_add_file(Prompts *prompts, const char *path, Error *error);

void prompts_free(Prompts *prompts);
