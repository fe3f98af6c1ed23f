// A model's config.json.
#pragma once

#include "checkpoint/pack.h"

// The source's config with whatever the recipe has changed, or else a new one, for a model whose
// tensors are the pack's. The caller owns it.
json_t *config_file_of(const Recipe *recipe, const WeightSource *source, const Pack *pack,
                       const Notes *notes);

// Whether the source's config gives the recipe's model, but for its MTP layers.
bool config_file_fits(const Recipe *recipe, const WeightSource *source);
