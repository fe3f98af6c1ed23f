// Prints plans as tables on standard output.
#pragma once

#include "tools/plan/search.h"
#include "tools/plan/suggestions.h"

void print_plan(const Plan *plan, const Suggestions *suggestions);

// These print the --sweep table. `width` is the width of the first column, which has the key and
// its values. `bases` are footnotes that say what each speed forecast is based on.
void print_sweep_heading(const char *key, int width);
void print_sweep_row(const char *value, int width, const Plan *plan);
void print_sweep_footer(const StringList *bases);

void print_search(const LayoutSearch *search);
