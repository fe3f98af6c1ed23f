// Which trained model a command means, and the recipe that runs it forward.
#pragma once

#include "run/recipe/draft.h"

// `asked` names a run's folder, a model's folder or name, or a recipe whose `out` has a run or that
// has model.weights. What it leaves open comes from the run, and if that includes the data,
// `*of_runs_data` is set; that is NULL for a command that reads no data. The result has no steps.
// Free it in any case.
bool trained_recipe_load(Recipe *recipe, const Draft *asked, bool *of_runs_data, const Notes *notes,
                         Error *error);
