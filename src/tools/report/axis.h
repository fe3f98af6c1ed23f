// The range of an axis, and round values to label it with.
#pragma once

#include "base/text.h"

enum { MAX_TICKS = 12 };

typedef struct {
    double min, max;
    bool logarithmic;
    int count;
    double ticks[MAX_TICKS];
    ShortText labels[MAX_TICKS];
} ChartAxis;

// Covers the values, which are finite, from one tick to another.
ChartAxis axis_linear(double min, double max);

// The values must be above 0.
ChartAxis axis_logarithmic(double min, double max);

// For steps, layers and experts: just that range, with ticks at whole numbers.
ChartAxis axis_integer(int64_t first, int64_t last);

// From 0 at the axis's least to 1 at its most.
double axis_position(const ChartAxis *axis, double value);
