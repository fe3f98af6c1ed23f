// Resolves where a recipe's model and tokenizer come from. All the settings that name one model on
// the hub are pinned to the same commit.
#pragma once

#include "config/recipe.h"

// Pins a name whose branch may have moved to the commit that the run in `out` used.
void pins_adopt(Entries *entries, const Notes *notes);

// Appends the config of a model on the hub, and pins each setting that has that name to the
// config's commit. `trusts_cache` chooses model_folder_reopen().
bool pins_read_config(Entries *entries, const char *name, bool trusts_cache, const Notes *notes,
                      Error *error);

// Resolves the commits of models on the hub, and the default tokenizer. This may need the network,
// so planning skips it.
bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error);

// Like recipe_locate(), for a command that needs a tokenizer even without data.path.
bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error);
