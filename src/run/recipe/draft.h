// A recipe as it was asked for, so that it can be loaded again with further settings.
#pragma once

#include "run/recipe/load.h"

// All zeros is the default recipe.
typedef struct {
    const char *name; // as for recipe_load(); not owned
    StringList overrides;
    bool resumes; // it is to be trained, so it goes on from the run in `out` if there is one
    int ranks;    // of that job, if they have started
} Draft;

Draft draft_copy(const Draft *draft);
void draft_free(Draft *draft);

// Appends a key=value.
void draft_set(Draft *draft, const char *format, ...) PRINTF_LIKE(2);
void draft_set_integer(Draft *draft, const char *key, int64_t value);
void draft_set_words(Draft *draft, const char *settings); // several, with spaces between

// What was set after `base`, of which it is a copy, as a command line. The caller frees it.
char *draft_changes(const Draft *draft, const Draft *base);

// Whether its settings name `out`, so that a command which trains nothing is about that run too.
bool draft_names_out(const Draft *draft);

// Free the recipe whether or not this succeeds.
bool draft_load(const Draft *draft, Recipe *recipe, const Notes *notes, Error *error);
