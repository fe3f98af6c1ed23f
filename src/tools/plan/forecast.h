// Forecasts the step time: it converts the dry run's counts of work and traffic into seconds on the
// hardware, and simulates the pipeline schedule with them.
#pragma once

#include "tools/plan/plan_types.h"

// Forecasts one step on `hardware`, which must be plan->hardware or a copy of it with other speeds.
Forecast forecast_step(const Plan *plan, const Hardware *hardware);

// Returns one op's part of the forecast's `compute_seconds`.
double forecast_op_seconds(const Plan *plan, Op op);

// Returns a sentence that says what a forecast for this hardware is based on.
const char *forecast_basis(const Hardware *hardware);
