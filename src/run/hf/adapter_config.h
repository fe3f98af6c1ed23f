// What PEFT's adapter_config.json means for LoRA. Modules and parameters have transformers' names.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Reports every key with which the adapter is more than a low-rank change to the weights.
bool adapter_config_check(json_t *config, Error *error);

// By target_modules, exclude_modules and layers_to_transform.
bool adapter_targets_module(const json_t *config, const char *module);

// By target_parameters, or by the name in target_modules of the `module` that the parameter was
// before transformers 5. PEFT excludes none of these.
bool adapter_targets_parameter(const json_t *config, const char *parameter, const char *module);

typedef struct {
    int64_t rank;
    double scale;
} LoraSize;

// Of a module or a parameter, by r, lora_alpha, their patterns and use_rslora.
LoraSize adapter_size(const json_t *config, const char *name);
