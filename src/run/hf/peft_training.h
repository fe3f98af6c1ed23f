// Decides whether a run can continue training a PEFT adapter's own matrices. It can if Moxie's
// lora.* settings can describe the adapter. Those settings have one rank and one alpha, and apply
// to every layer.
#pragma once

#include "run/hf/inventory.h"
#include "run/hf/peft_import.h"

// Whether the recipe's adapters, which `inventory` lists, are exactly those of the PEFT adapter.
bool adapter_is_continued(const PeftAdapter *adapter, const Recipe *recipe,
                          const Inventory *inventory);

// Tries the adapter's values for lora.alpha and lora.targets, except where the recipe sets them. If
// the resulting settings describe the adapter exactly, stores them in the recipe and returns true.
// Otherwise leaves the recipe unchanged.
bool adapter_choose_lora(const PeftAdapter *adapter, Recipe *recipe);
