#include "tools/report/rounding_log.h"

#include <math.h>

const char *const OPERAND_NAMES[OPERANDS] = {"input", "weight", "gradient"};

double quantization_percent(const json_t *matrix, QuantizationMeasure measure, int operand) {
    const json_t *share = json_object_get(json_object_get(matrix, OPERAND_NAMES[operand]),
                                          measure == MEASURE_ERROR ? "error" : "underflow");
    return json_is_null(share) ? INFINITY : 100 * json_number_value(share);
}

void quantization_log_add(QuantizationLog *log, int64_t step, json_t *report) {
    if (!json_object_size(report))
        return;
    for (QuantizationMeasure measure = 0; measure < MEASURES; measure++) {
        for (int operand = 0; operand < OPERANDS; operand++) {
            double worst = 0;
            const char *name;
            json_t *matrix;
            json_object_foreach (report, name, matrix)
                worst = fmax(worst, quantization_percent(matrix, measure, operand));
            curve_add(&log->worst[measure][operand], step, worst);
        }
    }
    json_decref(log->latest);
    log->latest = json_incref(report);
    log->latest_step = step;
}

void rounding_log_free(QuantizationLog *log) {
    json_decref(log->latest);
    log->latest = NULL;
}
