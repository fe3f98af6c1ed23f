// YAML files and scripts that a command writes where the user says.
#pragma once

#include "config/recipe.h"

// Before the work: refuses a place that cannot be written, and a file that is not just as Moxie
// wrote it. `path` may be NULL.
bool output_check(const char *path, Error *error);

// These write to standard output if `path` is NULL. The comment is optional. The recipe is as short
// as will do.
bool output_write(const char *path, const char *comment, const char *yaml, Error *error);
bool output_recipe(const char *path, const char *comment, const Recipe *recipe, Error *error);

// To standard output. It takes the reference.
void print_json(json_t *object);

// Whether all that was printed has reached standard output.
bool output_flush(Error *error);
