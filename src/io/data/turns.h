// Rewrites the messages and tools of ShareGPT and of OpenAI's older API into today's form, and
// decodes those that a row holds as JSON in a string.
#pragma once

#include <jansson.h>

#include "base/error.h"

// If `object[key]` is a string, replaces it with the JSON value that it holds, or with null if it
// is empty.
bool decode_json_string(json_t *object, const char *key, Error *error);

// Moves a value to another key, unless it is absent or that key already has a value.
void rename_key(json_t *object, const char *from, const char *to);

// Converts a list of messages in place. Malformed messages are left for chat_encode() to report.
// Sets `is_sharegpt` if a message has `from` and `value`.
bool turns_convert(json_t *messages, bool *is_sharegpt, Error *error);

// Converts the row's `tools`. With `wraps`, a bare function gets OpenAI's wrapper, as it has in a
// request to a server.
bool tools_convert(json_t *row, bool wraps, Error *error);
