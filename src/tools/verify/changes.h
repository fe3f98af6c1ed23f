// How two stored recipes differ. This goes by their text, so a later release's defaults and new
// settings change nothing.
#pragma once

#include <jansson.h>
#include <stdbool.h>

typedef struct {
    const char *ignored; // keys, or sections with their dot; with spaces between
    bool counts_open;    // whether to count a value that `base` leaves open, as null
} ChangeRule;

// A new array of "KEY is VALUE, not VALUE". Paths, logging and saving never count, nor does a
// setting that only one of them has, unless it is a variable.
json_t *recipe_changes(const char *base, const char *changed, ChangeRule rule);
