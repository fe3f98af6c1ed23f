// Builds the config.json of a Hugging Face export.
#pragma once

#include "run/hf/weight_writer.h"

// Refuses a model that transformers cannot reproduce, whatever its config.json says.
bool config_file_check(const ModelConfig *model, Error *error);

// Returns a new config that describes the tensors in `outputs`. It names the RoPE layouts
// (interleaved or half-split) that transformers uses, since an export permutes the weights to match
// them. If the source has a config of the same model type, the result is that config with the
// recipe's changes.
json_t *config_file_build(const Recipe *recipe, const WeightSource *source,
                          const WriteList *outputs);

// Removes the references to custom code, for a folder without the files that auto_map names.
void config_file_drop_code(json_t *config);

// Whether transformers would build the recipe's model from the source's config, MTP layers aside.
bool config_file_matches(const Recipe *recipe, const WeightSource *source);
