// The keys of a line of JSON Lines. One that may bear on what is learned is honoured or refused.
// Each function passes over the keys in `ignored`, which is data.ignore_keys, instead of refusing.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Rewrites a conversation in the terms that chat_encode() reads, and refuses its unknown keys.
// With `prompts` nothing is learned, so it refuses only keys that would be part of the prompt.
bool chat_normalize(json_t *line, const StringList *ignored, bool is_prompt, Error *error);

// A document may have any keys, except those that say that some of its text is not to be learned.
bool document_check_keys(const json_t *line, const StringList *ignored, Error *error);

// Fails with that advice on a key of a line, unless the key is among the `ignored`.
bool refuse_key(const char *key, const char *advice, const StringList *ignored, Error *error);
