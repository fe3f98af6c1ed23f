// Rewrites a row of a dataset from any known column layout, such as ShareGPT's or Alpaca's, into
// one of the three that the rest of Moxie reads: `text`, `messages`, or `prompt` and `completion`.
// Keys that the conversion does not use stay in the row, and chat_normalize() later accepts or
// refuses them.
#pragma once

#include <jansson.h>

#include "config/recipe.h"

// What the caller expects the row to be. A file's first row (ROW_FIRST) may be a document or a
// conversation, and the file's other rows must be of the same kind. ROW_PROMPT is an input of
// `moxie generate`, which needs no reply.
typedef enum { ROW_FIRST, ROW_DOCUMENT, ROW_CONVERSATION, ROW_PROMPT } RowUse;

// Converts the row in place, and fails if it is preference data. A row in no known layout is not an
// error here: the caller refuses it. Sets `is_text_named` if data.field or data.columns names the
// column that holds this row's text.
bool row_convert(const DataSettings *data, json_t *row, RowUse use, bool *is_text_named,
                 Error *error);
