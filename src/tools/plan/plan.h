// A recipe on some hardware, known without running it: the engine's dry pass on a rank of each
// pipeline stage.
#pragma once

#include "tools/plan/plan_types.h"

typedef enum {
    PLAN_PEAK_RANK = 1 << 0, // else any rank stands for its stage, which is off by a few rows
    PLAN_FORECAST = 1 << 1,  // with the ledgers
    PLAN_WHOLE = PLAN_PEAK_RANK | PLAN_FORECAST,
    PLAN_EXPLAINED = 1 << 2, // a layout that does not divide is refused with those that do
} PlanParts;

// The hardware must outlast the plan. Free the plan whether or not this succeeds.
bool plan_create(Plan *plan, const Draft *draft, const Hardware *hardware, PlanParts parts,
                 Error *error);
void plan_free(Plan *plan);

// Of the whole model, whatever the layout.
Counts count_parameters(const Recipe *recipe);

// Whether plan_create() would succeed. It is far quicker.
bool plan_is_possible(const Draft *draft, const Hardware *hardware, Error *error);

static inline int64_t plan_peak_bytes(const Plan *plan) {
    return plan->stages[plan->peak_rank].peak_bytes;
}

// Weights and optimizer state.
static inline int64_t plan_state_bytes(const Plan *plan) {
    const int64_t *bytes = plan->stages[plan->peak_rank].arena.by_kind;
    return bytes[MEMORY_WEIGHTS] + bytes[MEMORY_OPTIMIZER];
}
