// What a model is to continue, as tokens.
#pragma once

#include "io/chat/chat.h"

typedef struct {
    Tokens tokens;
    bool is_chat;
} Prompt;

// Set the first four, and leave the rest zero.
typedef struct {
    Encoder *encoder;
    const char *chat_name; // data.chat
    int64_t vocab_size;
    const StringList
        *ignored_keys; // data.ignore_keys; NULL to pass over all, as data.version 1 does

    const ChatFormat *chat; // once there is a conversation
    Prompt *items;
    size_t count, longest;
} Prompts;

// The text as it is. An empty one becomes the token that starts a document.
bool prompts_add_text(Prompts *prompts, const char *text, Error *error);

// A user's turn. `system` is optional.
bool prompts_add_question(Prompts *prompts, const char *system, const char *question, bool thinks,
                          Error *error);

// JSON Lines: `text` to continue, or `messages` or a `prompt` to answer. A reply at the end, as
// training data has, is left out.
bool prompts_add_file(Prompts *prompts, const char *path, Error *error);

void prompts_free(Prompts *prompts);
