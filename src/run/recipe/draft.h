// A Draft is a recipe that is not loaded yet: its name and its key=value overrides. It can be
// loaded many times, with more overrides each time.
#pragma once

#include "run/recipe/load.h"

// A zeroed Draft loads the default recipe.
typedef struct {
    const char *name; // as for recipe_load(); not owned
    StringList overrides;
    bool resumes; // for training: resume the run in `out`, if there is one
    int ranks;    // the job's size, if its ranks have started
} Draft;

Draft draft_copy(const Draft *draft);
void draft_free(Draft *draft);

// Appends a key=value.
void draft_set(Draft *draft, const char *format, ...) PRINTF_LIKE(2);
void draft_set_integer(Draft *draft, const char *key, int64_t value);
void draft_set_words(Draft *draft, const char *settings); // space-separated key=value pairs

// The overrides added since `draft` was copied from `base`, as a command line. The caller frees it.
char *draft_changes(const Draft *draft, const Draft *base);

// Whether the overrides set `out`. If so, even a non-training command loads that run's recipe.
bool draft_sets_out(const Draft *draft);

// Free the recipe whether or not this succeeds.
bool draft_load(const Draft *draft, Recipe *recipe, const Notes *notes, Error *error);
