// What a run's folder says of its settings, without loading them as a recipe.
#pragma once

#include "config/entries.h"

// The `out` of a command that has no run. Left at its default, the run that happens to be there
// would lend it its commits and its tokenizer.
#define NO_RUN "/dev/null"

// Whether the folder is a run's, rather than a Hugging Face model's.
bool folder_is_run(const char *folder);

// Appends the run's resolved settings as `source`.
bool stored_run_read(Entries *entries, const char *folder, Source source, Error *error);
