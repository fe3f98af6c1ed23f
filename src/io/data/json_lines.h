// The lines of JSON Lines, each a document or a conversation.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/messages.h"
#include "io/data/context.h"

enum { MAX_LINE_BYTES = 1 << 30 };

// Takes the first line off `rest`, without the spaces or byte-order mark before it. So a blank line
// is empty.
StringView line_next(StringView *rest);

// Returns a new reference to an object, or NULL. The caller says where the line is.
json_t *line_parse(StringView line, Error *error);

// With data.field set, a line that has both is a document.
bool line_is_conversation(const DataContext *context, const json_t *object);

// Refuses the keys that may bear on what is learned and are not honoured. Those that are, it
// rewrites for chat_encode().
bool line_check_keys(const DataContext *context, json_t *object, Error *error);

// A document's text, which lasts as long as the object.
bool line_text(const DataContext *context, json_t *object, StringView *text, Error *error);
