// Suggests changes of settings that would make a plan fit in memory.
#pragma once

#include "tools/plan/plan.h"

enum { MAX_SUGGESTIONS = 4 };

typedef struct {
    char *settings; // to add to the command line
    int64_t peak_bytes;
} Suggestion;

typedef struct {
    Suggestion items[MAX_SUGGESTIONS];
    int count;
} Suggestions;

// Every suggestion has been planned, and fits. Mild changes come first; removing layers is last.
// `asked` is the user's request. The plan was made from `draft`, which may add settings to it.
Suggestions suggestions_find(const Draft *asked, const Draft *draft, const Plan *plan);
void suggestions_free(Suggestions *suggestions);
