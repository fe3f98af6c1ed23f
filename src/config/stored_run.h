// What a run's folder says of its settings, without loading them as a recipe.
#pragma once

#include "config/entries.h"

// The `out` of a command that has no run. Left at its default, the run that happens to be there
// would lend it its commits and its tokenizer.
#define NO_RUN "/dev/null"

// Whether the folder is a run's, rather than a Hugging Face model's.
bool folder_is_run(const char *folder);

// The stricter test of a folder that may be anyone's: Moxie wrote its recipe.yaml.
bool folder_has_runs_recipe(const char *folder);

// The absolute path of the `out` that these entries give. The caller frees it.
char *stored_run_folder(const Entries *entries);

// Appends a resolved recipe's settings as `source`, with those that its version implies.
bool stored_recipe_read(Entries *entries, const char *text, const char *name, Source source,
                        Error *error);

// The same from a run's folder.
bool stored_run_read(Entries *entries, const char *folder, Source source, Error *error);

// One of those that is a whole number.
int64_t stored_integer(const Entries *entries, const char *key, int64_t otherwise);
