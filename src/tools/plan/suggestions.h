// What would make a plan fit.
#pragma once

#include "tools/plan/plan.h"

enum { MOST_REMEDIES = 4 };

typedef struct {
    char *settings; // to add to the command line
    int64_t peak_bytes;
} Remedy;

typedef struct {
    Remedy items[MOST_REMEDIES];
    int count;
} Remedies;

// Each has been planned, and fits. The mildest come first, and fewer layers last. `draft` is the
// plan's, and is a copy of what the user `asked`, perhaps with more settings.
Remedies remedies_find(const Draft *asked, const Draft *draft, const Plan *plan);
void remedies_free(Remedies *remedies);
