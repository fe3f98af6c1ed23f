// The time that a step spends in each op, from a run's trace or a plan's forecast.
#pragma once

#include "base/text.h"
#include "tools/report/page.h"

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
