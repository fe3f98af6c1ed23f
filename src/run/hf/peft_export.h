// LoRA adapters in PEFT's format.
#pragma once

#include "run/hf/import.h"

// Refuses a run whose adapters PEFT would not read as Moxie does.
bool peft_check_targets(const Recipe *run, Error *error);

// The adapter_config.json of an import that takes a run's adapters. The caller owns it.
json_t *peft_config(const Recipe *recipe, const Import *import, const Notes *notes);

// The folder or name of the model that a run's adapters go with, or NULL.
const char *peft_base(const WeightSource *source);
