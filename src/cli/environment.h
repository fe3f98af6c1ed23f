// Applies a recipe's `env` section to this process's environment, before the recipe is loaded.
#pragma once

#include "run/recipe/draft.h"

// Returns whether any variable changed. It ignores errors, which loading the recipe reports later.
bool set_recipe_env(const Draft *draft);

// OpenMP and the dynamic linker read their variables before main(). So if the recipe changes any
// variable, this executes the program again with `words`, the arguments after the program's name.
void restart_with_recipe_env(const Draft *draft, int count, char **words, const Notes *notes);
