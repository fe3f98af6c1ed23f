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
    const DataSettings *data; // how to read a file's rows; if NULL, unknown keys are ignored

    ChatFormat *chat; // set when the first conversation is added
    Prompt *items;
    size_t count, longest; // `longest` is the most tokens in any prompt
} Prompts;

// Adds plain text, after any tokens that the tokenizer's post-processor puts first, such as Llama
// 3's BOS. If that would give an empty prompt, the prompt is BOS, or else EOS, or else a newline.
bool prompts_add_text(Prompts *prompts, const char *text, Error *error);

// Adds a conversation of one user message. `system` is an optional system message.
bool prompts_add_user_message(Prompts *prompts, const char *system, const char *question,
                              bool thinks, Error *error);

// Adds a prompt for each row of a file. The model is to continue a row's `text`, or to reply to its
// `messages` or `prompt`. A final assistant reply, as in training data, is left out.
bool prompts_add_file(Prompts *prompts, const char *path, Error *error);

void prompts_free(Prompts *prompts);
