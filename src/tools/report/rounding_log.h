// What a run's numerics reports say of rounding to MXFP8.
#pragma once

#include <jansson.h>

#include "engine/model/params.h"
#include "tools/report/curve.h"

typedef enum { MEASURE_UNDERFLOW, MEASURE_ERROR, MEASURES } Measure;

extern const char *const ROUNDED_OPERANDS[OPERANDS];

// All zeros has seen nothing.
typedef struct {
    Curve worst[MEASURES][OPERANDS]; // per cent, over the matrices
    json_t *latest;                  // {MATRIX: {OPERAND: {MEASURE: share}}}
    int64_t latest_step;
} RoundingLog;

// `report` is a line's mxfp8, or NULL.
void rounding_log_add(RoundingLog *log, int64_t step, json_t *report);
void rounding_log_free(RoundingLog *log);

// Of one matrix in a report. It is infinite if the report says that it was not finite.
double rounding_percent(const json_t *matrix, Measure measure, int operand);
