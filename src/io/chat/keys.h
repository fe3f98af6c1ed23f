// Validates the keys of a row of data. A key that could affect training is either applied or
// refused. Keys in `ignored` (data.ignore_keys) are dropped instead of being refused.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Rewrites a conversation into the form that chat_encode() reads, and refuses unknown keys. With
// `is_prompt` there is no loss, so it refuses only unsupported keys that would change the prompt.
bool chat_normalize(json_t *line, const StringList *ignored, bool is_prompt, Error *error);

// Refuses a document's keys that ask to mask the loss on part of its text. Accepts all other keys.
bool document_check_keys(const json_t *line, const StringList *ignored, Error *error);

bool key_is_ignored(const StringList *ignored, const char *key);
bool key_is_metadata(const char *key);    // such as `id` or `source`
bool value_is_empty(const json_t *value); // absent, null, "", [] or {}

// Whether the string equals the content of one of the messages, ignoring white space around either.
// Many datasets repeat a message in a column of its own.
bool text_is_a_message(const json_t *string, const json_t *messages);

// Refuses `key`: sets an error that names the key, continues with `advice` and suggests
// data.ignore_keys, and returns false. Returns true instead if the key is in `ignored`.
bool refuse_key(const char *key, const char *advice, const StringList *ignored, Error *error);
