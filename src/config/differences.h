// How a run, such as a proxy, differs from real training of the model that it names.
#pragma once

#include "config/recipe.h"

// Formats an item of proxy.differences, as "KEY was VALUE". The caller frees it.
char *difference_text(const char *key, const char *original_value);

bool differences_mention(const StringList *items, const Setting *setting);

// Called when a recipe is loaded. It merges the lists of the recipes that it extends, adds the
// changes to the model's config, and drops the items whose setting has its original value again.
void differences_update(Recipe *recipe, const Entries *entries);

// Adds an item for each auxiliary loss that the model normally trains with and the recipe turns
// off.
void differences_add_losses_off(StringList *items, const Recipe *recipe);

// Lists why the run is not train-equivalent. Settings such as the parallel layout do not count.
StringList recipe_caveats(const Recipe *recipe);
