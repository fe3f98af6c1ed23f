// Keeps the settings that name one model on the hub at one commit of it.
#pragma once

#include "config/entries.h"

// A name whose branch may have moved gets the commit that the run in `out` has for it.
void pins_adopt(Entries *entries, const Notes *notes);

// Appends the config of a model on the hub, and pins each setting that has that name to the commit
// that the config came from. `trusts_cache` is as for model_folder_reopen().
bool pins_read_config(Entries *entries, const char *name, bool trusts_cache, const Notes *notes,
                      Error *error);
