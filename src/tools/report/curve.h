// A series of any length, downsampled into fixed memory. Neighboring values share a bin, which
// keeps their mean, minimum and maximum, so no spike is lost.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CURVE_BINS = 400, RECENT_VALUES = 10 };

typedef struct {
    int64_t first, last; // the range of x
    int64_t count, gaps; // how many values were finite, and how many were not
    double sum, min, max;
} Bin;

// A zeroed Curve is empty.
typedef struct {
    int64_t origin, width; // bin i starts at x = origin + i * width; the width doubles as needed
    int used;
    Bin bins[CURVE_BINS], whole;  // `whole` covers the entire series
    double recent[RECENT_VALUES]; // a ring buffer of the latest values
} Curve;

// `x` must increase from call to call. A value that is not finite is counted in `gaps`.
void curve_add(Curve *curve, int64_t x, double value);

static inline double bin_mean(const Bin *bin) {
    return bin->sum / (double)bin->count;
}

static inline double bin_middle(const Bin *bin) {
    return ((double)bin->first + (double)bin->last) / 2;
}

// Returns the mean of the last RECENT_VALUES values, or NaN if any is not finite. Use the harmonic
// mean for a throughput, so that it equals the tokens per step divided by the mean step time.
double curve_recent_mean(const Curve *curve, bool is_harmonic);

double curve_last(const Curve *curve);
