// The experts' loads over a run, in memory that does not grow with its length.
#pragma once

#include <jansson.h>

#include "tools/report/curve.h"

enum { LOAD_PERIODS = 16 };

typedef struct {
    int64_t first_step, last_step, records;
    double *tokens; // [layers, experts]
} LoadPeriod;

// All zeros has seen nothing.
typedef struct {
    int64_t layers, experts;
    Curve worst, mean; // over the layers, of the busiest expert's load over an even one
    Curve idle;        // per cent of the experts that got no token
    LoadPeriod periods[LOAD_PERIODS];
    int used;
    int64_t period_records; // doubles when the periods run out
} ExpertLoads;

// `table` is a line's expert_load. It is passed over unless it has the shape of the first.
void loads_add(ExpertLoads *loads, int64_t step, const json_t *table);

// The last two periods together: between 6% and a quarter of a long run. There must be some. The
// caller frees the tokens.
LoadPeriod loads_recent(const ExpertLoads *loads);

void loads_free(ExpertLoads *loads);
