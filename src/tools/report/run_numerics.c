// The section on MXFP8 numerics: underflow and quantization error by step, layer and matrix.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "run/hf/inventory.h"
#include "tools/report/sections.h"

enum { MAX_MATRIX_KINDS = 32, NO_LAYER = -1 };

static const char *const TITLES[MEASURES] = {"Underflow", "Relative error"};

typedef struct {
    const char *kind; // the matrix's name within its layer
    int64_t layer;
} MatrixName;

static MatrixName split_matrix_name(const char *name) {
    const char *rest;
    const int64_t layer = name_layer(name, &rest);
    return layer >= 0 && layer < MAX_LAYERS + MAX_MTP_DEPTH ? (MatrixName){rest + 1, layer}
                                                            : (MatrixName){name, NO_LAYER};
}

static void draw_by_step(Html *page, const Runs *runs, const QuantizationLog *log,
                         QuantizationMeasure measure) {
    LineChart chart = step_chart(runs, TITLES[measure], "% in the worst matrix", RANGE_FROM_ZERO);
    for (int i = 0; i < OPERANDS; i++)
        line_chart_add(&chart,
                       (ChartLine){QUANTIZED_OPERANDS[i], &log->worst[measure][i], i, true});
    line_chart_draw(page, &chart);
}

// Adds each layer's highest `measure` to the curve. Returns the last layer that was added.
static int64_t find_by_layer(Curve *curve, json_t *report, QuantizationMeasure measure,
                             int operand) {
    double worst[MAX_LAYERS + MAX_MTP_DEPTH];
    for (size_t i = 0; i < COUNT_OF(worst); i++)
        worst[i] = NAN;
    const char *name;
    json_t *matrix;
    json_object_foreach (report, name, matrix) {
        const int64_t layer = split_matrix_name(name).layer;
        if (layer != NO_LAYER)
            worst[layer] = fmax(worst[layer], quantization_percent(matrix, measure, operand));
    }
    for (size_t i = 0; i < COUNT_OF(worst); i++) {
        if (!isnan(worst[i]))
            curve_add(curve, (int64_t)i, worst[i]);
    }
    return curve->whole.last;
}

static void draw_by_layer(Html *page, const QuantizationLog *log, QuantizationMeasure measure) {
    Curve *curves = allocate(OPERANDS, sizeof *curves);
    char *title = string_format("%s by layer", TITLES[measure]),
         *unit = string_format("%% at step %s", format_grouped(log->latest_step).text);
    LineChart chart = {title, unit, "layer", .range = RANGE_FROM_ZERO};
    for (int i = 0; i < OPERANDS; i++) {
        chart.last_x = find_by_layer(&curves[i], log->latest, measure, i);
        line_chart_add(&chart, (ChartLine){QUANTIZED_OPERANDS[i], &curves[i], i, true});
    }
    line_chart_draw(page, &chart);
    free(unit);
    free(title);
    free(curves);
}

typedef struct {
    const char *name;
    double worst[MEASURES][OPERANDS];
} MatrixKind;

static int find_kinds(MatrixKind kinds[static MAX_MATRIX_KINDS], json_t *report) {
    int count = 0;
    const char *name;
    json_t *matrix;
    json_object_foreach (report, name, matrix) {
        const char *kind = split_matrix_name(name).kind;
        int k = 0;
        while (k < count && strcmp(kinds[k].name, kind) != 0)
            k++;
        if (k == count && count < MAX_MATRIX_KINDS)
            kinds[count++] = (MatrixKind){kind};
        for (int i = 0; k < count && i < MEASURES * OPERANDS; i++) {
            double *worst = &kinds[k].worst[i / OPERANDS][i % OPERANDS];
            *worst = fmax(*worst, quantization_percent(matrix, (QuantizationMeasure)(i / OPERANDS),
                                                       i % OPERANDS));
        }
    }
    return count;
}

static void draw_kinds(Html *page, const QuantizationLog *log) {
    MatrixKind kinds[MAX_MATRIX_KINDS];
    const int count = find_kinds(kinds, log->latest);
    html(page,
         "<details><summary>The worst layer for each kind of matrix, at step %s</summary>"
         "<div class=scroll><table><thead><tr><th>Matrix</th>",
         format_grouped(log->latest_step).text);
    for (int i = 0; i < MEASURES * OPERANDS; i++)
        html(page, "<th>%s<br>%s</th>", TITLES[i / OPERANDS], QUANTIZED_OPERANDS[i % OPERANDS]);
    html(page, "</tr></thead><tbody>\n");
    for (int k = 0; k < count; k++) {
        html(page, "<tr><th>%s</th>", kinds[k].name);
        for (int i = 0; i < MEASURES * OPERANDS; i++) {
            const double percent = kinds[k].worst[i / OPERANDS][i % OPERANDS];
            html(page, "<td>%s</td>",
                 isfinite(percent) ? format_percent(percent / 100).text : "not finite");
        }
        html(page, "</tr>\n");
    }
    html(page, "</tbody></table></div></details>\n");
}

void draw_numerics(Html *page, const Runs *runs) {
    bool any = false, any_in_mxfp8 = false;
    for (const ReportedRun *run = runs->items; run < runs->items + runs->count; run++) {
        const QuantizationLog *log = &run->quantization;
        if (!log->latest)
            continue;
        any = true;
        if (runs->count > 1)
            html(page, "<h3>%s</h3>\n", run->name);
        html(page, "<div class=row>\n");
        for (QuantizationMeasure measure = 0; measure < MEASURES; measure++) {
            if (log->worst[measure][0].whole.first < log->latest_step)
                draw_by_step(page, runs, log, measure);
            draw_by_layer(page, log, measure);
        }
        html(page, "</div>\n");
        draw_kinds(page, log);
    }
    if (any)
        html(page, "<p class=note>Underflow is the fraction of nonzero values that are quantized "
                   "to zero. Relative error is the norm of the quantization error divided by the "
                   "norm of the tensor.</p>\n");
    for (int i = 0; i < runs->count; i++) {
        const ReportedRun *run = &runs->items[i];
        any_in_mxfp8 |= run->recipe.precision == PRECISION_MXFP8;
        if (run->recipe.precision == PRECISION_MXFP8 && !run->quantization.latest)
            page_missing_data(page, run_label(runs, i),
                              "No numerics have been recorded. They are recorded at the last step, "
                              "and at the interval set by",
                              "mxfp8.report_every");
    }
    if (!any && !any_in_mxfp8)
        page_missing_data(page, "", "Nothing was quantized to MXFP8. To train in MXFP8, set",
                          "precision=mxfp8");
}
