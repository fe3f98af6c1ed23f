// Rewrites messages and tools from ShareGPT's form, or that of OpenAI's older function-calling API,
// into the form of OpenAI's current API. It also parses messages and tools that a row stores as
// JSON in a string.
#pragma once

#include <jansson.h>

#include "base/error.h"

// If `object[key]` is a string, replaces it with the JSON value that it holds, or with null if it
// is empty.
bool decode_json_string(json_t *object, const char *key, Error *error);

// Moves `object[from]` to `object[to]`. Does nothing if the value is absent or null, or if `to`
// already has a value that is not empty.
void rename_key(json_t *object, const char *from, const char *to);

// Converts a list of messages in place. Malformed messages are left for chat_encode() to report.
// Sets `is_sharegpt` if a message has `from` and `value`.
bool turns_convert(json_t *messages, bool *is_sharegpt, Error *error);

// Parses the items of the row's `tools` that are JSON strings. If `wraps` is set, it also puts each
// bare function into {"type": "function", "function": ...}, which is the form that the chat
// template receives from an inference server.
bool tools_convert(json_t *row, bool wraps, Error *error);
