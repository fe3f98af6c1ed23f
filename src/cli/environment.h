// Putting a recipe's `env` into force, before the recipe itself is loaded.
#pragma once

#include "cli/commands.h"

// Returns whether any variable has changed. Loading the recipe reports what is wrong with it.
bool set_recipe_env(const Draft *draft);

// OpenMP and the dynamic linker have read their variables before main(), so if any changes, this
// starts the command anew in this process. Call it first. It parses into `options`.
void start_with_recipe_env(Console *console, const Command *command, Option *options,
                           size_t option_count, int count, char **arguments);
