// Recipes on a page.
#pragma once

#include "config/recipe.h"
#include "tools/report/html.h"

// The model, the batch and the layout in a line each, within <dl class=facts>.
void draw_recipe_facts(Html *page, const Recipe *recipe);

// The settings, but for `out`, in which they are not all alike. It has a column for each name.
void draw_recipe_differences(Html *page, const Recipe *const *recipes, const char *const *names,
                             int count);

// Every setting, folded away. `name` may be empty.
void draw_whole_recipe(Html *page, const char *name, const Recipe *recipe);
