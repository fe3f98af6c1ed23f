// Lists how a run, such as a scaled-down proxy, differs from real training of the original model.
#pragma once

#include "config/recipe.h"

// Formats an item of proxy.differences, as "KEY was VALUE". The caller frees it.
char *difference_text(const char *key, const char *original_value);

bool differences_mention(const StringList *items, const Setting *setting);

// Called when a recipe is loaded. Merges the proxy.differences of its base recipes, adds an item
// for each change to the model's config, and drops the items whose setting is back at its original
// value.
void differences_update(Recipe *recipe, const Entries *entries);

// Adds an item for each auxiliary loss that the model normally trains with and the recipe turns
// off.
void differences_add_losses_off(StringList *items, const Recipe *recipe);

// Lists how the run differs from real training, ignoring settings such as the parallel layout.
StringList recipe_caveats(const Recipe *recipe);
