// A series of any length in fixed memory. Neighbouring values share a bin, which keeps their mean
// and their extremes, so that no spike is lost.
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { CURVE_BINS = 400, RECENT_VALUES = 10 };

typedef struct {
    int64_t first, last; // the x that it has seen
    int64_t count, gaps; // of finite values, and of the others
    double sum, min, max;
} Bin;

// All zeros is an empty curve.
typedef struct {
    int64_t origin, width; // bin i starts at x = origin + i * width; the width doubles as needed
    int used;
    Bin bins[CURVE_BINS], whole;
    double recent[RECENT_VALUES]; // a ring
} Curve;

// `x` must be above those before it. A value that is not finite is a gap.
void curve_add(Curve *curve, int64_t x, double value);

static inline double bin_mean(const Bin *bin) {
    return bin->sum / (double)bin->count;
}

static inline double bin_middle(const Bin *bin) {
    return ((double)bin->first + (double)bin->last) / 2;
}

// Of the last RECENT_VALUES; NaN if any of those is a gap. The second is for a rate of steps that
// each do the same work, and so agrees with the mean of their times.
double curve_recent_mean(const Curve *curve);
double curve_recent_rate(const Curve *curve);

double curve_last(const Curve *curve);
