// A model's generation config, read from its folder by the same rules as in transformers.
#pragma once

#include <jansson.h>

#include "config/model_config.h"

extern const char GENERATION_CONFIG[];

// Returns a new generation config, or NULL on failure. It is read from the generation_config.json
// at `path`. If `path` is NULL, it is built from `stored`, which is the model's config.json or
// NULL.
//
// The ids in model->eos_token_id are then added as stop tokens. If the file at `path` lists stop
// tokens, these override config.json's, so only the ids that the user set (those not in `stored`)
// are added.
json_t *generation_config_read(const char *path, const json_t *stored, const ModelConfig *model,
                               Error *error);

bool generation_has_stops(const json_t *config);

// Ignores an id that is already a stop token, or that is outside the vocabulary.
void generation_add_stop(json_t *config, int64_t id, const ModelConfig *model);

// Returns the first key in `config` that would change which token is chosen and that Moxie does not
// implement, or NULL.
const char *generation_unsupported_key(const json_t *config);

// Returns a key's value as a new array. A scalar becomes an array of one.
json_t *generation_list(const json_t *config, const char *key);
