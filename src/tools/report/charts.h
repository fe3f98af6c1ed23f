// The charts of a report, as inline SVG. Labels are positioned by percentages and only the lines
// are stretched, so a chart fits any width without a script.
#pragma once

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

// These widen a finite range to round numbers. A logarithmic axis needs positive values.
ChartAxis axis_linear(double min, double max);
ChartAxis axis_logarithmic(double min, double max);

// Covers exactly this range of steps, layers or experts, with ticks at integers.
ChartAxis axis_integer(int64_t first, int64_t last);

// Returns 0 at the axis's minimum and 1 at its maximum.
double axis_position(const ChartAxis *axis, double value);

typedef struct {
    const char *name;
    const Curve *curve;
    int style; // the color index
    bool dots;
} ChartLine;

typedef enum {
    RANGE_FITTED, // logarithmic if the values span too wide a range for a linear axis
    RANGE_FROM_ZERO,
    RANGE_WITH_REFERENCE, // linear, and wide enough to show the reference line
} AxisRange;

typedef struct {
    const char *title, *unit;
    const char *x_name; // NULL for steps
    int64_t first_x, last_x;
    AxisRange range;
    bool tall;
    const char *reference_name; // if set, a dashed line is drawn at `reference`
    double reference;
    ChartLine lines[COLORS];
    int count;
} LineChart;

// An empty curve is not added, and a chart without lines is not drawn. A value that is not finite
// is marked with a cross.
void line_chart_add(LineChart *chart, ChartLine line);
void line_chart_draw(Html *page, const LineChart *chart);

// Horizontal bars, which may be stacked from several parts.
typedef struct {
    Html *page;
    const char *title, *unit;
    double full;              // the value that fills the whole width
    const char *const *names; // the parts' names (NULL if unused), or NULL for plain bars
    int parts;
    ShortText (*format)(double); // formats a part's tooltip
    const char *limit_name;      // the legend's name for the bars' limits, or NULL
} BarChart;

typedef struct {
    const char *label; // NULL to group the bar with the previous one
    const double *values;
    int style;                   // the color index of the first part
    double limit;                // where a vertical limit line is drawn; 0 for none
    const char *figure;          // the value as text, printed beside the bar
    const char *detail, *remark; // optional text after `figure`; a narrow page hides the remark
} Bar;

void bar_chart_begin(const BarChart *chart);
void bar_chart_add(const BarChart *chart, Bar bar);
void bar_chart_end(const BarChart *chart);

// The parts of a memory bar are the arena's MemoryKinds and then these two.
enum { USE_STAGING = MEMORY_KINDS, USE_OTHER, MEMORY_USES };

typedef struct {
    char *label;
    double bytes[MEMORY_USES];
    double capacity; // 0 if unknown
} MemoryRow;

// Draws each device's memory against its capacity, and frees the rows' labels. `other` is the
// legend's name for the USE_OTHER part.
void memory_chart_draw(Html *page, MemoryRow *rows, size_t count, const char *other);

enum { MAX_OP_NAMES = 96 };

typedef struct {
    ShortText name;
    double seconds;
    double roofline_seconds; // 0 if unknown
} OpTime;

// The time that one step spends in each op, from a run's trace or a plan's forecast.
typedef struct {
    OpTime ops[MAX_OP_NAMES];
    int count;
    double seconds; // of the whole step
    int64_t step;
} OpTimes;

// Adds `time` to the op with that name.
void op_times_add(OpTimes *times, const char *name, OpTime time);

// Draws a bar chart of the time in each op, slowest first. `all` holds the op times of `count`
// runs. Each op gets one bar for each run that has op times, colored by the run's index.
void op_times_draw(Html *page, const char *title, const char *unit, const OpTimes *const *all,
                   int count);
