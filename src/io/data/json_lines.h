// Parses the lines of a JSON Lines file. Each holds a document or a conversation.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/messages.h"
#include "io/data/context.h"

enum { MAX_LINE_BYTES = 1 << 30 };

// Removes the first line from `rest` and returns it, without leading spaces or byte-order mark.
StringView line_next(StringView *rest);

// Returns a new reference to an object, or NULL. The caller adds the line number to the error.
json_t *line_parse(StringView line, Error *error);

// False for a line with the key that data.field names, even if it has a conversation too.
bool line_is_conversation(const DataContext *context, const json_t *object);

// Refuses unsupported keys that could affect training, and normalizes `object` for chat_encode().
bool line_check_keys(const DataContext *context, json_t *object, Error *error);

// Finds a document's text. The view is valid as long as the object is.
bool line_text(const DataContext *context, json_t *object, StringView *text, Error *error);
