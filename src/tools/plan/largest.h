// The largest value of a setting at which a recipe still fits.
#pragma once

#include "tools/plan/plan.h"

typedef enum { FIT_INVALID, FIT_TOO_LARGE, FIT_OK } FitResult;

typedef struct {
    FitResult (*of)(const void *context, const Draft *draft);
    const void *context;
} FitCheck;

// By the hardware's memory.
FitCheck memory_judge(const Hardware *hardware);

enum { NONE_FITS = -1 };

typedef struct {
    int64_t least, most;
    int64_t start; // it is doubled from here, so it had best be a value that divides
} Bounds;

typedef struct {
    int64_t value;  // or NONE_FITS
    bool overflows; // whether a larger one was too large, and not just impossible
} Largest;

// Values that are impossible, as when they do not divide, are passed over. Of the others, all up to
// some size are taken to fit.
Largest largest_value(const Draft *draft, const char *key, Bounds bounds, FitCheck check);
