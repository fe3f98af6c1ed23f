// A model's settings for generation, as transformers takes them from its folder.
#pragma once

#include <jansson.h>

#include "config/model_config.h"

extern const char GENERATION_CONFIG[];

// Returns a new object, or NULL. A generation_config.json at `path` hides the model's config.json,
// which is `stored`; either may be NULL. The stop tokens of `model` are added if the file has none,
// or if `stored` lacks them, since they are then the user's choice.
json_t *generation_config_read(const char *path, const json_t *stored, const ModelConfig *model,
                               Error *error);

bool generation_has_stops(const json_t *config);

// It leaves out an id that is there already, or that the model does not have.
void generation_add_stop(json_t *config, int64_t id, const ModelConfig *model);

// The first setting that changes which token is chosen and that Moxie does not apply, or NULL.
const char *generation_unsupported_key(const json_t *config);

// A value that is a list, or that stands for a list of itself, as a new array.
json_t *generation_list(const json_t *config, const char *key);
