// Searches for the largest value of a setting with which a recipe still fits.
#pragma once

#include "tools/plan/plan.h"

typedef enum { FIT_INVALID, FIT_TOO_LARGE, FIT_OK } FitResult;

// The limits that a recipe must fit within.
typedef struct {
    const Hardware *hardware;
    bool memory;               // whether it must fit in the hardware's memory
    int64_t parameters;        // the most parameters, or 0 for no limit
    const char *hardware_name; // the cluster.hardware to give a proxy; NULL for the local machine
    int64_t devices; // a proxy's device count; 0 for the fewest that the command line allows
} Budget;

FitResult check_budget(const Budget *budget, const Draft *draft);

enum { NONE_FITS = -1 };

typedef struct {
    int64_t least, most;
    int64_t start; // the search doubles from here, so it should be a valid value
} Bounds;

typedef struct {
    int64_t value;  // or NONE_FITS
    bool overflows; // whether some larger value was valid but exceeded the budget
} Largest;

// Invalid values, such as those that fail a divisibility check, are skipped. The search assumes
// that all valid values up to some limit fit.
Largest largest_value(const Draft *draft, const char *key, Bounds bounds, const Budget *budget);
