// Exports a run's LoRA adapters in PEFT's format.
#pragma once

#include "run/hf/import.h"

// Refuses a run whose adapters PEFT would not read as Moxie does.
bool peft_check_targets(const Recipe *run, Error *error);

// Builds adapter_config.json. `import` describes the run's weights, with the adapters unmerged.
json_t *peft_config(const Recipe *recipe, const Import *import, const Notes *notes);

// The folder or hub name of the base model of a run's adapters, or NULL.
const char *peft_base(const WeightSource *source);
