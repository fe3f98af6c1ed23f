// Resolves where a recipe's model and tokenizer come from. All the settings that name one model on
// the hub are pinned to the same commit.
#pragma once

#include "config/recipe.h"

// A name whose branch may have moved gets the commit that the run in `out` has for it.
void pins_adopt(Entries *entries, const Notes *notes);

// Appends the config of a model on the hub, and pins each setting that has that name to the commit
// that the config came from. `trusts_cache` is as for model_folder_reopen().
bool pins_read_config(Entries *entries, const char *name, bool trusts_cache, const Notes *notes,
                      Error *error);

// Settles what may need the network, and so what a plan does without: the commits of models on the
// hub, and the default tokenizer.
bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error);

// The same where text is read even without data.path.
bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error);
