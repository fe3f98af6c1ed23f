// Self-contained HTML pages. The caller frees each one's text.
#pragma once

#include "tools/plan/suggestions.h"
#include "tools/report/runs.h"

// `hardware` is optional, and gives the capacity of the runs' devices.
char *report_runs(const Runs *runs, const Hardware *hardware);

// `overrides` are the settings that were added to the recipe of that name.
char *report_plan(const char *name, const StringList *overrides, const Plan *plan,
                  const Suggestions *suggestions);
