// The sections that pages are built from. If a run lacks a section's data, the section names the
// setting that would record it.
#pragma once

#include "tools/report/runs.h"

void draw_run_summary(Html *page, const Runs *runs);
void draw_expert_loads(Html *page, const Runs *runs);
void draw_numerics(Html *page, const Runs *runs);

// Writes one line each for the model, the batch and the parallel layout, inside <dl class=facts>.
void draw_recipe_facts(Html *page, const Recipe *recipe);

// draw_caveats() warns if the recipe differs from real training. draw_whole_recipe() lists its
// settings in a collapsed block. `name` is the run's name, and may be empty.
void draw_caveats(Html *page, const char *name, const Recipe *recipe);
void draw_whole_recipe(Html *page, const char *name, const Recipe *recipe);

// Returns an empty chart whose x axis covers the steps of all the runs.
static inline LineChart step_chart(const Runs *runs, const char *title, const char *unit,
                                   AxisRange range) {
    return (LineChart){title, unit, .first_x = runs->first_step == 1 ? 0 : runs->first_step,
                       .last_x = runs->last_step, .range = range};
}
