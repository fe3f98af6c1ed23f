// Plans for people, on standard output.
#pragma once

#include "tools/plan/search.h"
#include "tools/plan/suggestions.h"

// `remedies` is optional.
void print_plan(const Plan *plan, const Suggestions *suggestions);

// A table of one key's values. `width` is of the widest of those and the key.
void print_sweep_heading(const char *key, int width);
void print_sweep_row(const char *value, int width, const Plan *plan);
void print_sweep_refusal(const char *value, int width, const Error *error);
void print_sweep_footing(const StringList *bases);

void print_search(const Search *search);
