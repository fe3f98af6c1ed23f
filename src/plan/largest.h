// The largest value of a setting at which a recipe still fits.
#pragma once

#include "plan/plan.h"

typedef enum { VERDICT_IMPOSSIBLE, VERDICT_TOO_LARGE, VERDICT_FITS } Verdict;

typedef struct {
    Verdict (*of)(const void *context, const Draft *draft);
    const void *context;
} Judge;

// By the hardware's memory.
Judge memory_judge(const Hardware *hardware);

enum { NONE_FITS = -1 };

// Values that are impossible, as when they do not divide, are passed over. Of the others, all up to
// some size are taken to fit.
int64_t largest_value(const Draft *draft, const char *key, int64_t least, int64_t most,
                      Judge judge);
