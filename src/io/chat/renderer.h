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

// This frees all values of `jinja`, and then keeps its own there.
bool renderer_open(Renderer *renderer, Jinja *jinja, const ChatFormat *format,
                   const ChatTemplate *template, const Chat *chat, Error *error);

typedef struct {
    size_t count; // of messages
    bool adds_generation_prompt;
    bool thinks;
    size_t learned; // the number, from 1, of the message that gets a reply's origins, or 0
} RenderRequest;

bool renderer_run(Renderer *renderer, RenderRequest request, JinjaOutput *output, Error *error);

static inline Rendered rendered_of(JinjaOutput output) {
    return (Rendered){output.text, output.origins, output.size};
}
