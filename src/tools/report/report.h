// Writes a report of runs or of a plan as one self-contained HTML page, which the caller frees.
#pragma once

#include "tools/plan/suggestions.h"
#include "tools/report/runs.h"

// `hardware` may be NULL. It gives the memory capacity of the runs' devices.
char *report_runs(const Runs *runs, const Hardware *hardware);

// `overrides` are the settings given on the command line after the recipe `name`.
char *report_plan(const char *name, const StringList *overrides, const Plan *plan,
                  const Suggestions *suggestions);
