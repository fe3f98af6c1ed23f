// The recipes and messages that a card stores, which must hold no absolute path or host name.
#pragma once

#include "config/recipe.h"
#include "tools/verify/values.h"

bool has_absolute_path(const char *text);

// Whether the text is UTF-8 with no control characters.
bool is_one_line(const char *text);

// Returns the text on one line, with each absolute path cut to its last component and the host's
// name replaced by HOST. The caller frees the results of this function and the next two.
char *portable_message(const char *text);

// Returns the card's recipe as YAML. It omits `out` and the input paths, which each command gives.
char *portable_card_recipe(const Recipe *recipe);

// Returns a run's recipe as YAML. Each path becomes its entry in `names`, or else its base name.
char *portable_run_recipe(const Recipe *recipe, const json_t *names);

// Parses a recipe that a card stores. Free the recipe whether or not this succeeds.
bool stored_recipe_parse(Recipe *recipe, const char *text, const char *folder, Error *error);

typedef struct {
    const char *ignored; // space-separated keys; one that ends in a dot ignores a whole section
    bool counts_null;    // whether a change from null in `base` to a value is reported
} ChangeRule;

// Appends "KEY is VALUE, not VALUE" for each setting in which two stored recipes differ. It
// compares their YAML without loading them, so a later release's defaults and new settings have no
// effect. It ignores path, logging and checkpoint settings. It also ignores a key that only one
// recipe has, unless the key is an environment variable.
void recipe_add_changes(json_t *changes, const char *base, const char *changed, ChangeRule rule);

// Returns the same changes as a new array.
json_t *recipe_changes(const char *base, const char *changed, ChangeRule rule);
