// Rewrites a row in any known layout, such as ShareGPT's or Alpaca's, into one of Moxie's own:
// `text`, `messages`, or `prompt` and `completion`. Keys that it does not use stay in the row, for
// chat_normalize() to accept or refuse.
#pragma once

#include <jansson.h>

#include "config/recipe.h"

// What the row is expected to be. A file's first row decides that for the rest of the file.
typedef enum { ROW_FIRST, ROW_DOCUMENT, ROW_CONVERSATION, ROW_PROMPT } RowUse;

// Refuses preference data. A row in no known layout is left for the caller to refuse. Sets
// `is_text_named` if a setting names the column of this row's text.
bool row_convert(const DataSettings *data, json_t *row, RowUse use, bool *is_text_named,
                 Error *error);
