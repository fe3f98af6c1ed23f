// Interprets a PEFT adapter's adapter_config.json as PEFT does. Modules and parameters have the
// names that they have in transformers.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Reports every key that makes the adapter more than a low-rank change to the weights.
bool adapter_config_check(json_t *config, Error *error);

bool adapter_targets_module(const json_t *config, const char *module);

// `module` is the name by which target_modules selected this parameter before transformers 5. PEFT
// does not apply exclude_modules to parameters.
bool adapter_targets_parameter(const json_t *config, const char *parameter, const char *module);

// Whether modules_to_save makes the adapter train its own copy of the module.
bool adapter_saves_module(const json_t *config, const char *module);

// The module's list in trainable_token_indices, or NULL. The reference is borrowed.
json_t *adapter_token_indices(const json_t *config, const char *module);

// The update is scaled by alpha / rank. rsLoRA's other scaling is folded into alpha.
typedef struct {
    int64_t rank;
    double alpha;
} LoraSize;

LoraSize adapter_size(const json_t *config, const char *name);
