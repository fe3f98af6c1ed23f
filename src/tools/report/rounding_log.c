#include "tools/report/rounding_log.h"

#include <math.h>

const char *const ROUNDED_OPERANDS[OPERANDS] = {"input", "weight", "gradient"};

double rounding_percent(const json_t *matrix, Measure measure, int operand) {
    const json_t *share = json_object_get(json_object_get(matrix, ROUNDED_OPERANDS[operand]),
                                          measure == MEASURE_ERROR ? "error" : "underflow");
    return json_is_null(share) ? INFINITY : 100 * json_number_value(share);
}

void rounding_log_add(RoundingLog *log, int64_t step, json_t *report) {
    if (!json_object_size(report))
        return;
    for (Measure measure = 0; measure < MEASURES; measure++) {
        for (int operand = 0; operand < OPERANDS; operand++) {
            double worst = 0;
            const char *name;
            json_t *matrix;
            json_object_foreach (report, name, matrix)
                worst = fmax(worst, rounding_percent(matrix, measure, operand));
            curve_add(&log->worst[measure][operand], step, worst);
        }
    }
    json_decref(log->latest);
    log->latest = json_incref(report);
    log->latest_step = step;
}

void rounding_log_free(RoundingLog *log) {
    json_decref(log->latest);
    log->latest = NULL;
}
