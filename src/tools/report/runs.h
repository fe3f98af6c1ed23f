// What a report shows of some runs, gathered in one pass over each one's metrics.
#pragma once

#include <jansson.h>

#include "engine/model/params.h"
#include "tools/plan/hardware.h"
#include "tools/report/charts.h"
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

enum { MAX_RUNS = COLORS };

typedef enum {
    METRIC_LM_LOSS,
    METRIC_VAL_LOSS,
    METRIC_MTP_LOSS, // these three are 0 while off, and such steps are left out
    METRIC_INDEXER_LOSS,
    METRIC_BALANCE_LOSS,
    METRIC_GRAD_NORM,
    METRIC_LR,
    METRIC_STEP_TIME,
    METRIC_TOKENS_PER_S,
    METRIC_TFLOPS,
    METRIC_LOSS_DIFFERENCE, // lm_loss less the first run's, at the steps that both have
    METRIC_COUNT
} Metric;

typedef struct {
    char *folder;     // absolute
    const char *name; // the end of that, with enough to tell it from the others
    Recipe recipe;
    int64_t first_step, last_step; // 0 if there are none yet
    int64_t skipped, first_skipped;
    double tokens, peak_bytes; // at the last step
    Curve curves[METRIC_COUNT];
    ExpertLoads loads;
    QuantizationLog quantization;
    OpTimes op_times;
    json_t *ranks; // those of ranks.json, or NULL
} ReportedRun;

typedef struct {
    ReportedRun *items;
    int count;
    int64_t first_step, last_step; // of any
} Runs;

bool folder_is_reportable(const char *folder);

// Free the runs whether or not this succeeds.
bool runs_read(Runs *runs, const StringList *folders, const Notes *notes, Error *error);
void runs_free(Runs *runs);

// For legends: empty if there is no other run to tell it from.
static inline const char *run_label(const Runs *runs, int index) {
    return runs->count > 1 ? runs->items[index].name : "";
}
