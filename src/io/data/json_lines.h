// Parses the lines that rows.h makes of a file. Each holds a document or a conversation.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/messages.h"
#include "io/data/context.h"
#include "io/data/layouts.h"

// Removes the first line from `rest` and returns it, without leading spaces or byte-order mark.
StringView line_next(StringView *rest);

// Returns a new reference to an object, or NULL. The caller adds the line number to the error.
json_t *line_parse(StringView line, Error *error);

// False for a line with the key that data.field names, even if it has a conversation too.
bool line_is_conversation(const DataContext *context, const json_t *object);

// Rewrites a row in another layout, such as Alpaca's, into one of Moxie's own.
bool line_convert(const DataContext *context, json_t *object, RowUse use, Error *error);

// Like line_convert(), but also refuses unsupported keys that could affect training, and normalizes
// `object` for chat_encode().
bool line_normalize(const DataContext *context, json_t *object, RowUse use, Error *error);

// Finds a document's text. The view is valid as long as the object is.
bool line_text(const DataContext *context, json_t *object, StringView *text, Error *error);
