// Finds the trained model for `moxie eval` or `moxie generate`, and builds its recipe.
#pragma once

#include "run/recipe/draft.h"

// `asked` is the user's arguments. They name a run folder, a model's folder or hub name, or a
// recipe. A recipe must set model.weights or have a run in its `out` folder. Settings that the user
// does not give are inherited from the run. `*inherits_data` is set if the data is inherited too;
// pass NULL if the command reads no data. Free the recipe even if this fails.
bool inference_recipe_load(Recipe *recipe, const Draft *asked, bool *inherits_data,
                           const Notes *notes, Error *error);
