// The time of a step: the ledgers' work at the hardware's prices, played through the pipeline.
#pragma once

#include "tools/plan/plan_types.h"

// The hardware may differ from the plan's in its speeds.
Forecast forecast_step(const Plan *plan, const Hardware *hardware);

// That op's part of the plan's `compute_seconds`.
double forecast_op_seconds(const Plan *plan, Op op);

// What such a forecast is, in a sentence.
const char *forecast_basis(const Hardware *hardware);
