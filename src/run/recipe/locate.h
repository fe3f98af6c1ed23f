// Resolves where a recipe's model and tokenizer come from. To pin a name on the Hugging Face hub is
// to replace its branch or tag with a Git commit, as in ORGANIZATION/MODEL@COMMIT. All the settings
// that name one model are pinned to the same commit.
#pragma once

#include "config/recipe.h"

// Pins hub names to the commits that the run in `out` used, since their branches may have moved.
void hub_pin_to_run_commits(Entries *entries, const Notes *notes);

// Appends the config of the hub model `name`, and pins every setting that names this model to the
// config's commit. If `trusts_cache` is true, a cached commit is used without asking the hub.
// `trains` is as for folder_read_settings().
bool hub_read_config_and_pin(Entries *entries, const char *name, bool trains, bool trusts_cache,
                             const Notes *notes, Error *error);

// Resolves the commits of models on the hub, and the default tokenizer. This may need the network,
// so planning skips it.
bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error);

// Like recipe_locate(), for a command that needs a tokenizer even without data.path.
bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error);
