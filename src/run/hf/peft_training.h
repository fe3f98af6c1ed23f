// Training on from a PEFT adapter's own matrices. That is possible if Moxie's LoRA settings, which
// have one rank and alpha and apply to every layer, can describe the adapter.
#pragma once

#include "run/hf/inventory.h"
#include "run/hf/peft_import.h"

// Whether the recipe's adapters, which `inventory` lists, are exactly those of the PEFT adapter.
bool adapter_is_continued(const PeftAdapter *adapter, const Recipe *recipe,
                          const Inventory *inventory);

// Takes lora.alpha and lora.targets from the adapter unless the recipe gives them, if the recipe
// then continues the adapter. Returns whether it does.
bool adapter_choose_lora(const PeftAdapter *adapter, Recipe *recipe);
