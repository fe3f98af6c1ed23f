// How a run differs from real training of the model that it names.
#pragma once

#include "config/recipe.h"

// An item of proxy.differences. The caller frees it.
char *difference_text(const char *key, const char *original_value);

bool differences_mention(const StringList *items, const Setting *setting);

// For loading: joins the recipes' lists, adds the cuts to the model's config, and drops the items
// that have been undone.
void differences_update(Recipe *recipe, const Entries *entries);

// Adds to `items` each loss that the model is trained with and that the recipe turns off.
void differences_add_losses_off(StringList *items, const Recipe *recipe);

// Each reason why the run is not train-equivalent. A layout, for one, is no such reason.
StringList recipe_caveats(const Recipe *recipe);
