// Runs a chat template on the first messages of a conversation, with the variables that
// transformers' apply_chat_template() would give it.
#pragma once

#include "io/chat/format.h"
#include "io/chat/rendered.h"

typedef struct {
    Jinja *jinja;
    const ChatTemplate *template;
    const Chat *chat;
    JinjaValue *messages, *variables;
    size_t variable_count;
} Renderer;

// Converts the conversation to Jinja values, which live in `jinja`. This first frees all the values
// that `jinja` already holds.
bool renderer_open(Renderer *renderer, Jinja *jinja, const ChatFormat *format,
                   const ChatTemplate *template, const Chat *chat, Error *error);

typedef struct {
    size_t count; // how many messages to render
    bool adds_generation_prompt;
    bool thinks;
    size_t learned; // the 1-based number of the reply that is being learned, or 0 for none
} RenderRequest;

bool renderer_run(Renderer *renderer, RenderRequest request, JinjaOutput *output, Error *error);

static inline Rendered rendered_of(JinjaOutput output) {
    return (Rendered){output.text, output.origins, output.size};
}
