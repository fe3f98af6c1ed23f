// What would make a plan fit.
#pragma once

#include "plan/plan.h"

enum { MOST_REMEDIES = 4 };

typedef struct {
    char *settings; // to add to the command line
    int64_t peak_bytes;
} Remedy;

typedef struct {
    Remedy items[MOST_REMEDIES];
    int count;
} Remedies;

// Each has been planned, and fits. The mildest come first, and fewer layers last.
Remedies remedies_find(const Draft *draft, const Plan *plan);
void remedies_free(Remedies *remedies);
