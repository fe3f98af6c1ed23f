// What a report shows of some runs, gathered in one pass over each one's metrics.
#pragma once

#include "tools/plan/hardware.h"
#include "tools/report/loads.h"
#include "tools/report/op_times.h"
#include "tools/report/rounding_log.h"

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
