// Reads settings from a Hugging Face folder, which holds either a model or a PEFT adapter.
#pragma once

#include <jansson.h>

#include "config/entries.h"
#include "io/hub/model_folder.h"

// Appends the config of the model in `folder`. If the folder holds an adapter, appends the config
// of the adapter's base model, and if the adapter has its own embeddings, their vocabulary size. If
// `trains` is true, the adapter's rank becomes the default of lora.rank. If `trusts_cache` is true,
// a cached commit of the base model is used without asking the hub for a newer one.
bool folder_read_settings(Entries *entries, ModelFolder *folder, bool trains, bool trusts_cache,
                          Error *error);

// Returns the default of lora.rank for a run that starts from the adapter with this config.
int64_t peft_default_rank(const json_t *config);
