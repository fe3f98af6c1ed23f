// The keys of a config.json, read with the precedence that transformers gives them.
#pragma once

#include "config/model_config.h"

// A new object with the keys that are settings, each under its name in the settings table.
json_t *config_settings(const json_t *config, ModelType type);

// A new object with the keys that Moxie knows nothing of, which it only carries along.
json_t *config_unknown_keys(json_t *config);
