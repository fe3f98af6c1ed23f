// Finds the text that a model must generate after a prompt, in order to give a reply.
#pragma once

#include "io/chat/renderer.h"

// `prompt` renders the messages before the reply `index` with the generation prompt, and `whole`
// renders them with the reply. Replaces `out` with the reply's text, up to the end of its stop.
// Fails if the template leaves out part of the reply.
bool reply_find(const ChatFormat *format, const Renderer *renderer, size_t index, Rendered prompt,
                Rendered whole, RenderedBuffer *out, Error *error);

// Fails if the prompt for the reply `index` lacks the tools, or a message since the last reply.
bool prompt_check(const Renderer *renderer, size_t index, Rendered prompt, Error *error);
