// The range of an axis, and round values to label it with.
#pragma once

#include "base/text.h"
#include "engine/backend/arena.h"
#include "tools/report/curve.h"
#include "tools/report/page.h"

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

typedef struct {
    Html *page;
    const char *title, *unit;
    double full;                 // the value of the whole width
    const char *const *names;    // of the parts, for the legend; NULL for plain bars
    int parts;                   // one that no bar has may lack a name
    ShortText (*format)(double); // for a part's read-out
    const char *limit_name;      // optional: what the bars' limits are
} BarChart;

typedef struct {
    const char *label; // NULL if the bar belongs with the one before
    const double *values;
    int style;    // of the first part
    double limit; // 0 for none
    const char *figure, *detail;
    const char *remark; // optional, like the detail; a narrow page leaves it out
} Bar;

void bar_chart_begin(const BarChart *chart);
void bar_chart_add(const BarChart *chart, Bar bar);
void bar_chart_end(const BarChart *chart);

// After the arena's kinds.
enum { USE_STAGING = MEMORY_KINDS, USE_OTHER, MEMORY_USES };

typedef struct {
    char *label;
    double bytes[MEMORY_USES];
    double capacity; // 0 if unknown
} MemoryRow;

// `other` says what USE_OTHER is. It frees the labels.
void memory_chart_draw(Html *page, MemoryRow *rows, size_t count, const char *other);

enum { MAX_OP_NAMES = 96 };

typedef struct {
    ShortText name;
    double seconds;
    double roofline_seconds; // that the roofline allows; 0 if unknown
} OpTime;

// All zeros has no times.
typedef struct {
    OpTime ops[MAX_OP_NAMES];
    int count;
    double seconds; // of the whole step
    int64_t step;
} OpTimes;

// Adds to the row of that name.
void op_times_add(OpTimes *times, const char *name, OpTime time);

// From a trace.json, an event at a time.
bool op_times_read(OpTimes *times, const char *path, Error *error);

// A bar for each of the `count` that has times, in the colour of its index. The slowest come first.
void op_times_draw(Html *page, const char *title, const char *unit, const OpTimes *const *all,
                   int count);
