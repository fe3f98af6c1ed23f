// A template's output, together with the origin of each byte. An origin says whether the template
// itself wrote the byte, or else from which part of the conversation the template copied it.
#pragma once

#include "base/bytes.h"
#include "io/chat/messages.h"
#include "io/jinja/jinja.h"

// The origins other than FROM_TEMPLATE. Those below FROM_TOOLS are used only for the one reply that
// is being learned. Every other message has a single origin, from FROM_MESSAGE up. An origin is one
// byte, so the origins of tool calls and of messages wrap around within their ranges.
enum {
    FROM_ANSWER = 1,
    FROM_REASONING,
    FROM_ARGUMENTS,
    FROM_REST_OF_REPLY, // any other part of the reply, such as a tool call's id
    FROM_CALL,          // the name of a tool call
    FROM_TOOLS = 48,
    FROM_OPTIONS, // chat_template_kwargs
    FROM_MESSAGE,
};

static inline JinjaOrigin origin_of_call(size_t index) {
    return (JinjaOrigin)(FROM_CALL + index % (FROM_TOOLS - FROM_CALL));
}

static inline JinjaOrigin origin_of_message(size_t index) {
    return (JinjaOrigin)(FROM_MESSAGE + index % (256 - FROM_MESSAGE));
}

static inline bool is_of_reply(JinjaOrigin origin) {
    return origin != FROM_TEMPLATE && origin < FROM_TOOLS;
}

// Borrowed text.
typedef struct {
    const char *bytes;
    const JinjaOrigin *origins;
    size_t size;
} Rendered;

static inline Rendered rendered_part(Rendered text, size_t first, size_t end) {
    return (Rendered){text.bytes + first, text.origins + first, end - first};
}

static inline Rendered rendered_from(Rendered text, size_t first) {
    return rendered_part(text, first, text.size);
}

static inline bool rendered_has_origin(Rendered text, JinjaOrigin origin) {
    return memrchr(text.origins, origin, text.size);
}

bool rendered_is_from_template(Rendered text);
size_t rendered_common_prefix(Rendered a, Rendered b);

// Returns the position of the first `wanted` that the template itself wrote, or the text's size.
size_t rendered_find(Rendered text, const char *wanted);

// Returns the range from the first to the last byte that was copied from the reply being learned.
// If there is no such byte, the range is empty and lies at the end of the text.
Range rendered_reply_range(Rendered text);

// Owned text. A zeroed struct is empty.
typedef struct {
    Bytes bytes, origins;
} RenderedBuffer;

void rendered_buffer_append(RenderedBuffer *buffer, Rendered text);
void rendered_buffer_append_view(RenderedBuffer *buffer, StringView text, JinjaOrigin origin);
void rendered_buffer_append_literal(RenderedBuffer *buffer, const char *text);
void rendered_buffer_truncate(RenderedBuffer *buffer, size_t size);
Rendered rendered_buffer_text(RenderedBuffer *buffer);
void rendered_buffer_free(RenderedBuffer *buffer);
