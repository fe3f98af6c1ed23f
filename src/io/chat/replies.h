// Finds the text that a model must generate after a prompt to produce a given reply.
#pragma once

#include "io/chat/renderer.h"

// The reply is message number `index`, counted from 0. `prompt` is the rendering of the messages
// before it, with the generation prompt. `whole` is the rendering of those messages and the reply.
// This replaces `out` with the text to train on, which ends with the reply's stop. It fails if the
// template leaves out part of the reply.
bool reply_find(const ChatFormat *format, const Renderer *renderer, size_t index, Rendered prompt,
                Rendered whole, RenderedBuffer *out, Error *error);

// Fails if the prompt for the reply at `index` lacks the tools, or lacks one of the messages that
// follow the previous reply with loss.
bool prompt_check(const Renderer *renderer, size_t index, Rendered prompt, Error *error);
