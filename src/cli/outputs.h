// Files that a command writes where the user says. Each begins with a heading of the command's.
#pragma once

#include "config/recipe.h"

// Before the work: refuses a place that cannot be written, and a file that the command did not
// write. `path` may be NULL.
bool output_check(const char *path, const char *heading, Error *error);

bool output_write(const char *path, const char *text, Error *error);

#define RECIPE_HEADING "# Written by `moxie "

// As short a recipe as will do, to standard output if `path` is NULL. `comment` goes on after
// RECIPE_HEADING.
bool output_recipe(const char *path, const Recipe *recipe, const char *comment, Error *error);

// Whether all that was printed has reached standard output.
bool output_flush(Error *error);
