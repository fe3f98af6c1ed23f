// Parses the JSON Lines that rows_read() produces. Each line holds a document or a conversation.
#pragma once

#include "io/chat/chat.h"
#include "io/chat/messages.h"
#include "io/data/context.h"
#include "io/data/layouts.h"

// Removes the first line from `rest` and returns it, without leading spaces or byte-order mark.
StringView line_next(StringView *rest);

// Parses a line, and returns a new reference to its JSON object, or NULL on failure. The caller
// adds the line number to the error.
json_t *line_parse(StringView line, Error *error);

// Whether the row is a conversation. A row that has the key named by data.field is a document, even
// if it also has messages.
bool line_is_conversation(const DataContext *context, const json_t *object);

// Rewrites a row in another layout, such as Alpaca's, into one of Moxie's own.
bool line_convert(const DataContext *context, json_t *object, RowUse use, Error *error);

// Like line_convert(), but also refuses unsupported keys that could affect training, and normalizes
// `object` for chat_encode().
bool line_normalize(const DataContext *context, json_t *object, RowUse use, Error *error);

// Finds a document's text. The view is valid as long as the object is.
bool line_text(const DataContext *context, json_t *object, StringView *text, Error *error);
