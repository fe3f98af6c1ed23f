// The sections of losses and of throughput.
#include <stdlib.h>

#include "tools/report/run_sections.h"

enum { MIN_STEPS_TO_ZOOM = 100 };

static void add_metric(LineChart *chart, const Runs *runs, Metric metric) {
    for (int i = 0; i < runs->count; i++)
        line_chart_add(chart, (ChartLine){run_label(runs, i), &runs->items[i].curves[metric], i,
                                          .dots = metric == METRIC_VAL_LOSS});
}

static void draw_metric(Html *page, const Runs *runs, Metric metric, const char *title,
                        const char *unit, AxisRange range) {
    LineChart chart = step_chart(runs, title, unit, range);
    add_metric(&chart, runs, metric);
    line_chart_draw(page, &chart);
}

static void draw_lm_loss(Html *page, const Runs *runs, bool second_half) {
    const Curve *curves = runs->items[0].curves;
    LineChart chart = step_chart(runs, second_half ? "LM loss, second half" : "LM loss",
                                 "nats a token", RANGE_FITTED);
    chart.tall = true;
    if (second_half)
        chart.first_x = (chart.first_x + chart.last_x) / 2;
    if (runs->count > 1) {
        add_metric(&chart, runs, METRIC_LM_LOSS);
    } else {
        line_chart_add(&chart, (ChartLine){"training", &curves[METRIC_LM_LOSS], 0});
        line_chart_add(&chart,
                       (ChartLine){"validation", &curves[METRIC_VAL_LOSS], 1, .dots = true});
    }
    line_chart_draw(page, &chart);
}

static void draw_difference(Html *page, const Runs *runs) {
    char *title = string_format("Difference from %s", runs->items[0].name);
    LineChart chart = step_chart(runs, title, "LM loss at the same step", RANGE_WITH_REFERENCE);
    chart.tall = true;
    chart.reference_name = "";
    add_metric(&chart, runs, METRIC_LOSS_DIFFERENCE);
    line_chart_draw(page, &chart);
    free(title);
}

static void explain_curves(Html *page, const Runs *runs) {
    int64_t width = 0;
    bool validated = false, same_tokens = true;
    const TrainSettings *first = &runs->items[0].recipe.train;
    for (const ReportedRun *run = runs->items; run < runs->items + runs->count; run++) {
        const TrainSettings *own = &run->recipe.train;
        width = max_i64(width, run->curves[METRIC_LM_LOSS].width);
        validated |= run->curves[METRIC_VAL_LOSS].used > 0;
        same_tokens &= own->global_batch * own->seq_len == first->global_batch * first->seq_len;
    }
    if (!same_tokens)
        html(page, "<p class=warning>These runs' steps hold different numbers of tokens.</p>\n");
    if (width > 1)
        html(page,
             "<p class=note>A point of a line is the mean of up to %s steps. The band around it "
             "reaches their least and greatest, so a spike of one step shows.</p>\n",
             format_grouped(width).text);
    if (!validated)
        html(page, "<p class=note>There is no validation loss. It needs real data, and follows "
                   "<code>data.validation</code>, <code>eval.sequences</code> and "
                   "<code>eval.every</code>.</p>\n");
}

void draw_losses(Html *page, const Runs *runs) {
    html(page, "<div class=\"row broad\">\n");
    draw_lm_loss(page, runs, false);
    const bool zooms = runs->last_step - runs->first_step + 1 >= MIN_STEPS_TO_ZOOM;
    if (runs->count > 1)
        draw_difference(page, runs);
    else if (zooms)
        draw_lm_loss(page, runs, true);
    html(page, "</div><div class=row>\n");
    if (runs->count > 1)
        draw_metric(page, runs, METRIC_VAL_LOSS, "Validation loss", NULL, RANGE_FITTED);
    draw_metric(page, runs, METRIC_MTP_LOSS, "MTP loss", NULL, RANGE_FITTED);
    draw_metric(page, runs, METRIC_INDEXER_LOSS, "Indexer loss", NULL, RANGE_FITTED);
    draw_metric(page, runs, METRIC_BALANCE_LOSS, "Balance loss", NULL, RANGE_FITTED);
    draw_metric(page, runs, METRIC_GRAD_NORM, "Gradient norm", "before clipping", RANGE_FROM_ZERO);
    draw_metric(page, runs, METRIC_LR, "Learning rate", NULL, RANGE_FROM_ZERO);
    html(page, "</div>\n");
    explain_curves(page, runs);
}

void draw_throughput(Html *page, const Runs *runs) {
    html(page, "<div class=row>\n");
    draw_metric(page, runs, METRIC_TOKENS_PER_S, "Tokens/s", "whole job", RANGE_FROM_ZERO);
    draw_metric(page, runs, METRIC_STEP_TIME, "Step time", "seconds", RANGE_FROM_ZERO);
    draw_metric(page, runs, METRIC_TFLOPS, "Model TFLOP/s", "a device", RANGE_FROM_ZERO);
    html(page,
         "</div>\n<p class=note>Validation and saving are not counted. Model FLOPs are by "
         "Megatron-Bridge's count, with nothing for recomputation; where attention is sparse, "
         "only its selected keys count.</p>\n");
}
