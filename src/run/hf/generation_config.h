// A model's generation config, read from its folder by the same rules as in transformers.
#pragma once

#include <jansson.h>

#include "config/model_config.h"

extern const char GENERATION_CONFIG[];

// Returns a new object, or NULL. It comes from the generation_config.json at `path`, or without a
// path from `stored`, the model's config.json (or NULL). It gains the stop tokens of `model`. If
// the file has its own stop tokens, it gains only those that the user set (those not in `stored`).
json_t *generation_config_read(const char *path, const json_t *stored, const ModelConfig *model,
                               Error *error);

bool generation_has_stops(const json_t *config);

// Ignores an id that is already a stop token, or that is outside the vocabulary.
void generation_add_stop(json_t *config, int64_t id, const ModelConfig *model);

// The first setting that changes which token is chosen and that Moxie does not apply, or NULL.
const char *generation_unsupported_key(const json_t *config);

// Returns a key's value as a new array. A scalar becomes an array of one.
json_t *generation_list(const json_t *config, const char *key);
