// Reads the settings of a model's folder that may hold a PEFT adapter.
#pragma once

#include "config/entries.h"
#include "io/hub/model_folder.h"

// Appends the config of the model in `folder`, or of the base model of the adapter there, with the
// vocabulary size of the adapter's saved embeddings. If `trains` is true, the adapter's rank
// becomes the default of lora.rank. If `trusts_cache` is true, a cached commit of the base model is
// used.
bool folder_read_settings(Entries *entries, ModelFolder *folder, bool trains, bool trusts_cache,
                          Error *error);
