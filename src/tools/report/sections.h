// Recipes on a page.
#pragma once

#include "config/recipe.h"
#include "tools/report/charts.h"
#include "tools/report/page.h"
#include "tools/report/runs.h"

// The model, the batch and the layout in a line each, within <dl class=facts>.
void draw_recipe_facts(Html *page, const Recipe *recipe);

// The settings, but for `out`, in which they are not all alike. It has a column for each name.
void draw_recipe_differences(Html *page, const Recipe *const *recipes, const char *const *names,
                             int count);

// Every setting, folded away. `name` may be empty.
void draw_whole_recipe(Html *page, const char *name, const Recipe *recipe);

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
