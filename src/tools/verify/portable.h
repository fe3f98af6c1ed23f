// Text and recipes with nothing in them that belongs to one machine.
#pragma once

#include <jansson.h>
#include <stdbool.h>

#include "config/recipe.h"

bool has_absolute_path(const char *text);

// Whether it is UTF-8 with no control characters.
bool is_one_line(const char *text);

// On one line, with each absolute path cut to its last component, and without this host's name.
char *portable_message(const char *text);

// The card's own: every setting, but for `out` and the inputs, which each command names.
char *portable_card_recipe(const Recipe *recipe);

// A run's, with each path as `names` has it, or else cut to its last component.
char *portable_run_recipe(const Recipe *recipe, const json_t *names);

typedef struct {
    const char *ignored; // keys, or sections with their dot; with spaces between
    bool counts_open;    // whether to count a value that `base` leaves open, as null
} ChangeRule;

// A new array of "KEY is VALUE, not VALUE". Paths, logging and saving never count, nor does a
// setting that only one of them has, unless it is a variable.
json_t *recipe_changes(const char *base, const char *changed, ChangeRule rule);
