// Interprets a PEFT adapter's adapter_config.json as PEFT does. Modules and parameters have the
// names that they have in transformers.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Checks that the config describes a LoRA adapter that Moxie can apply. The error lists every key
// that is unsupported, such as use_dora, or that has an invalid value.
bool adapter_config_check(json_t *config, Error *error);

bool adapter_targets_module(const json_t *config, const char *module);

// Whether the adapter targets a parameter that is not in a linear layer, such as a layer's fused
// experts. Before transformers 5 the parameter was a linear layer named `module`, so target_modules
// may select it by that name. PEFT does not apply exclude_modules to parameters.
bool adapter_targets_parameter(const json_t *config, const char *parameter, const char *module);

// Whether modules_to_save makes the adapter train its own copy of the module.
bool adapter_saves_module(const json_t *config, const char *module);

// The module's list in trainable_token_indices, or NULL. The reference is borrowed.
json_t *adapter_token_indices(const json_t *config, const char *module);

// A module's rank and alpha. Its update is scaled by alpha / rank. rsLoRA divides by sqrt(rank)
// instead, so for rsLoRA this alpha is the config's lora_alpha times sqrt(rank).
typedef struct {
    int64_t rank;
    double alpha;
} LoraSize;

LoraSize adapter_size(const json_t *config, const char *name);
