// What a run's numerics reports say of rounding to MXFP8.
#pragma once

#include <jansson.h>

#include "engine/model/params.h"
#include "tools/report/curve.h"

typedef enum { MEASURE_UNDERFLOW, MEASURE_ERROR, MEASURES } QuantizationMeasure;

extern const char *const OPERAND_NAMES[OPERANDS];

// All zeros has seen nothing.
typedef struct {
    Curve worst[MEASURES][OPERANDS]; // per cent, over the matrices
    json_t *latest;                  // {MATRIX: {OPERAND: {MEASURE: share}}}
    int64_t latest_step;
} QuantizationLog;

// `report` is a line's mxfp8, or NULL.
void quantization_log_add(QuantizationLog *log, int64_t step, json_t *report);
void rounding_log_free(QuantizationLog *log);

// Of one matrix in a report. It is infinite if the report says that it was not finite.
double quantization_percent(const json_t *matrix, QuantizationMeasure measure, int operand);
