// Horizontal bars, each with its label and its figure, and perhaps in several parts.
#pragma once

#include "base/text.h"
#include "tools/report/page.h"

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
