// Curves against steps or layers, in SVG.
//
// Labels are placed by percentages, and only the lines are stretched, so one drawing suits any
// width with no script.
#pragma once

#include "tools/report/curve.h"
#include "tools/report/page.h"

typedef struct {
    const char *name;
    const Curve *curve;
    int style;
    bool dots;
} ChartLine;

typedef enum {
    RANGE_FITTED, // logarithmic if the values span too much to read otherwise
    RANGE_FROM_ZERO,
    RANGE_WITH_REFERENCE, // linear, with the rule in view
} AxisRange;

typedef struct {
    const char *title, *unit;
    const char *x_name; // NULL for steps
    int64_t first_x, last_x;
    AxisRange range;
    bool tall;
    const char *reference_name; // optional: a dashed line at `rule`
    double reference;
    ChartLine lines[COLORS];
    int count;
} LineChart;

// Leaves out a line that has nothing to show. Values that were not finite get a mark.
void line_chart_add(LineChart *chart, ChartLine line);

// Nothing if it has no lines.
void line_chart_draw(Html *page, const LineChart *chart);
