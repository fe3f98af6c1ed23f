// Searches for the largest value of a setting with which a recipe still fits.
#pragma once

#include "tools/plan/plan.h"

typedef enum { FIT_INVALID, FIT_TOO_LARGE, FIT_OK } FitResult;

typedef struct {
    FitResult (*of)(const void *context, const Draft *draft);
    const void *context;
} FitCheck;

// Checks whether a recipe fits in the hardware's memory.
FitCheck memory_fit_check(const Hardware *hardware);

enum { NONE_FITS = -1 };

typedef struct {
    int64_t least, most;
    int64_t start; // the search doubles from here, so it should be a valid value
} Bounds;

typedef struct {
    int64_t value;  // or NONE_FITS
    bool overflows; // whether some larger value was too large, and not just invalid
} Largest;

// Invalid values, such as those that do not divide, are skipped. The search assumes that all valid
// values up to some limit fit.
Largest largest_value(const Draft *draft, const char *key, Bounds bounds, FitCheck check);
