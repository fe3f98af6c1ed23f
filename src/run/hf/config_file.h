// Builds the config.json of a Hugging Face export.
#pragma once

#include "run/hf/weight_writer.h"

// Refuses a model for which no config.json would make transformers compute what Moxie does.
bool config_file_check(const ModelConfig *model, Error *error);

// Returns a new config that describes the tensors in `outputs`, with transformers' RoPE layouts. It
// is the source's config with the recipe's changes, if the source has a usable one.
json_t *config_file_of(const Recipe *recipe, const WeightSource *source, const WriteList *outputs);

// Removes the references to custom code, for a folder without the files that auto_map names.
void config_file_drop_code(json_t *config);

// Whether the source's config gives the recipe's model in transformers, apart from MTP layers.
bool config_file_matches(const Recipe *recipe, const WeightSource *source);
