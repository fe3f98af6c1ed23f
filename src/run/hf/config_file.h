// A model's config.json.
#pragma once

#include "run/hf/weight_writer.h"

// Refuses a model for which no config.json would make transformers compute what Moxie does.
bool config_file_check(const ModelConfig *model, Error *error);

// The source's config with whatever the recipe has changed, or else a new one, for a model whose
// tensors are the pack's, with RoPE in transformers' layouts. The caller owns it.
json_t *config_file_of(const Recipe *recipe, const WeightSource *source, const WriteList *outputs);

// For a folder that lacks the Python files that the config's auto_map names.
void config_file_drop_code(json_t *config);

// Whether transformers builds the recipe's model from the source's config, but for its MTP layers.
bool config_file_matches(const Recipe *recipe, const WeightSource *source);
