// Applies a recipe's `env` section to this process's environment, before the recipe is loaded.
#pragma once

#include "run/recipe/draft.h"

// Sets the variables, and returns whether any of them changed. Errors in the recipe are ignored
// here, because they are reported later, when the recipe is loaded.
bool set_recipe_env(const Draft *draft);

// Sets the variables and, if any of them changed, executes the program again. The restart is needed
// because OpenMP and the dynamic linker read their variables before main() starts. `words` are the
// arguments after the program's name.
void restart_with_recipe_env(const Draft *draft, int count, char **words, const Notes *notes);
