// Reads a model's settings from a preset, a run or a Hugging Face config.json. The keys of a
// config.json have the aliases, defaults and precedence that transformers gives them.
#pragma once

#include "config/recipe.h"

// Returns the config of the text model. For a multimodal model of type kimi_k25, that is its
// text_config. For any other, it is `config` itself, which may be NULL. The reference is borrowed.
json_t *config_text_model(json_t *config);

// Returns a new object with the config's keys that are settings, named as in the settings table.
json_t *config_settings(const json_t *config, ModelType type);

// Returns a new object with the keys that Moxie does not know, which exports copy unchanged.
json_t *config_unknown_keys(json_t *config);

// Returns a new reference to a parsed config.json, or NULL.
json_t *config_json_read(const char *path, Error *error);

// Appends the keys of a preset, a config.json, a folder that has one, or a run's folder.
bool model_config_read(Entries *entries, const char *name, Error *error);

// Appends the defaults of the model_type in `entries`, where they differ from the general defaults.
void model_config_add_defaults(Entries *entries);

// Renames each alias of a model key to its name in the settings table.
void model_config_normalize_keys(Entries *entries);

// Keys that most config.json files have and that do not affect training. A recipe may contain these
// keys and anything nested under them, whereas any other unknown key in a recipe is an error.
extern const char *const IGNORED_MODEL_KEYS[]; // ends with NULL
bool model_key_is_ignored(const char *key);

// Fills in the per-layer lists, and checks that the shapes fit together. Reports every problem.
bool model_config_resolve(ModelConfig *model, const Entries *entries, const Notes *notes,
                          Error *error);

// After settings_assign() has failed, appends the model's shape problems to `error`. Adds nothing
// if the shape checks depend on an invalid value.
void model_config_add_problems(Recipe *recipe, const Entries *entries, Error *error);
