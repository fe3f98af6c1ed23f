// Loads a recipe from its sources: a file, the command line, the model's config and a stored run.
#pragma once

#include "run/recipe/locate.h"

// `name` is a YAML file, a shipped recipe, a preset, a config.json or NULL; `overrides` are
// key=value. Free the recipe whether or not this succeeds.
bool recipe_load(Recipe *recipe, const char *name, const char *const *overrides,
                 size_t override_count, const Notes *notes, Error *error);

// The same for a job that will train, on so many `ranks`, or at 0 on as many as its layout needs.
// If `out` holds a run, what is not given again keeps that run's value.
bool recipe_load_to_resume(Recipe *recipe, const char *name, const StringList *overrides, int ranks,
                           const Notes *notes, Error *error);

// A recipe's `env` alone, for which neither its model nor the network is needed.
bool recipe_read_env(StringList *variables, const char *name, const StringList *overrides,
                     bool resumes, Error *error);

// recipe_load() from the text of a resolved recipe.
bool recipe_parse(Recipe *recipe, const char *text, const char *name, Error *error);
