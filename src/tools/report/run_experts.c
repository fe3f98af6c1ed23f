// The section of expert loads.
#include <stdlib.h>

#include "tools/report/heat_map.h"
#include "tools/report/run_sections.h"

enum { MAX_EXPERTS_SIDE_BY_SIDE = 64 };

// The rows are the model's MoE layers, and then those of multi-token prediction.
static ShortText *name_layers(const ReportedRun *run) {
    const ModelConfig *model = &run->recipe.model;
    ShortText *names = allocate((size_t)run->loads.layers, sizeof *names);
    int64_t row = 0;
    for (int64_t i = 0; row < run->loads.layers; i++) {
        const long long beyond = i - model->num_hidden_layers;
        if (beyond >= 0)
            snprintf(names[row++].text, sizeof *names, beyond ? "MTP %lld" : "MTP", beyond + 1);
        else if (model->mlp_layer_types.items[i] == MLP_SPARSE)
            snprintf(names[row++].text, sizeof *names, "%lld", (long long)i);
    }
    return names;
}

static void draw_period(Html *page, const ReportedRun *run, const char *title,
                        const LoadPeriod *period) {
    const int64_t layers = run->loads.layers, experts = run->loads.experts;
    double *ratios = allocate((size_t)(layers * experts), sizeof *ratios);
    for (int64_t first = 0; first < layers * experts; first += experts) {
        double all = 0;
        for (int64_t i = first; i < first + experts; i++)
            all += period->tokens[i];
        for (int64_t i = first; all > 0 && i < first + experts; i++)
            ratios[i] = period->tokens[i] * (double)experts / all;
    }
    const ShortText first = format_grouped(period->first_step);
    char *steps =
        period->first_step == period->last_step
            ? string_format("step %s", first.text)
            : string_format("steps %s to %s", first.text, format_grouped(period->last_step).text);
    ShortText *names = name_layers(run);
    heat_map_draw(page, &(HeatMap){title, steps, layers, experts, ratios, names});
    free(names);
    free(steps);
    free(ratios);
}

static void draw_maps(Html *page, const Runs *runs) {
    html(page, "<div class=\"row broad\">\n");
    for (const ReportedRun *run = runs->items; run < runs->items + runs->count; run++) {
        const ExpertLoads *loads = &run->loads;
        if (!loads->used)
            continue;
        if (runs->count == 1 && loads->used > 2 && loads->experts <= MAX_EXPERTS_SIDE_BY_SIDE)
            draw_period(page, run, "At first", &loads->periods[0]);
        LoadPeriod recent = loads_recent(loads);
        draw_period(page, run, runs->count > 1 ? run->name : "Lately", &recent);
        free(recent.tokens);
    }
    html(page, "</div>\n");
}

static void draw_balance(Html *page, const Runs *runs) {
    LineChart imbalance_chart = step_chart(runs, "Busiest expert",
                                           runs->count > 1 ? "× an even load, in the worst layer"
                                                           : "× an even load",
                                           RANGE_WITH_REFERENCE),
              idle = step_chart(runs, "Idle experts", "% with no token in a step", RANGE_FROM_ZERO);
    imbalance_chart.reference = 1;
    imbalance_chart.reference_name = "even";
    for (int i = 0; i < runs->count; i++) {
        const ExpertLoads *loads = &runs->items[i].loads;
        line_chart_add(
            &imbalance_chart,
            (ChartLine){runs->count > 1 ? run_label(runs, i) : "worst layer", &loads->worst, i});
        if (runs->count == 1 && loads->layers > 1)
            line_chart_add(&imbalance_chart, (ChartLine){"mean of the layers", &loads->mean, 1});
        line_chart_add(&idle, (ChartLine){run_label(runs, i), &loads->idle, i});
    }
    html(page, "<div class=\"row broad\">\n");
    line_chart_draw(page, &imbalance_chart);
    line_chart_draw(page, &idle);
    html(page, "</div>\n");
}

void draw_expert_loads(Html *page, const Runs *runs) {
    draw_maps(page, runs);
    draw_balance(page, runs);
    for (int i = 0; i < runs->count; i++) {
        const ReportedRun *run = &runs->items[i];
        if (run->loads.used)
            continue;
        if (!recipe_has_experts(&run->recipe))
            page_missing_data(page, run_label(runs, i), "The model has no experts.", NULL);
        else
            page_missing_data(page, run_label(runs, i),
                              "No expert loads have been recorded. Every step records them with",
                              "log.expert_load_every=1");
    }
}
