// The sections of a page about runs. Where a run lacks one's data, it says what would record them.
#pragma once

#include "tools/report/line_chart.h"
#include "tools/report/runs.h"

void draw_run_summary(Html *page, const Runs *runs);
void draw_losses(Html *page, const Runs *runs);
void draw_throughput(Html *page, const Runs *runs);
void draw_expert_loads(Html *page, const Runs *runs);
void draw_numerics(Html *page, const Runs *runs);

// `hardware` is optional, and gives the capacity.
void draw_run_memory(Html *page, const Runs *runs, const Hardware *hardware);

// Over all the runs' steps, with no lines yet.
static inline LineChart step_chart(const Runs *runs, const char *title, const char *unit,
                                   AxisRange range) {
    return (LineChart){title, unit, .first_x = runs->first_step == 1 ? 0 : runs->first_step,
                       .last_x = runs->last_step, .range = range};
}
