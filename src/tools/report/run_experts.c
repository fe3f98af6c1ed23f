// The section on expert load: heat maps by layer and expert, and the imbalance over time.
#include <math.h>
#include <stdlib.h>

#include "tools/report/sections.h"

typedef struct {
    const char *title, *unit;
    int64_t layers, experts;
    const double *ratios;         // [layers, experts]; load divided by the layer's mean load
    const ShortText *layer_names; // [layers]
} HeatMap;

// The heat map's shades, by an expert's load relative to the mean load. The scale is roughly
// logarithmic, and is the same for every map so that maps can be compared. The first shade is for
// an expert with no tokens.
static const struct {
    double below;
    const char *label; // the upper bound as the legend shows it
} SHADES[] = {{1e-300, ""}, {0.25, "¼"},     {0.5, "½"}, {0.75, "¾"}, {0.9, "0.9"},
              {1.1, "1.1"}, {4.0 / 3, "1⅓"}, {2, "2"},   {4, "4"},    {INFINITY, ""}};

enum {
    SHADE_COUNT = COUNT_OF(SHADES),
    BALANCED_SHADE = 5, // drawn as the background
    LABEL_PIXELS = 17,
    MAX_GRID_CELLS = 64, // a map with more columns than this has no grid lines
};

static int shade_of(double ratio) {
    int shade = 0;
    while (shade < SHADE_COUNT - 1 && ratio >= SHADES[shade].below)
        shade++;
    return shade;
}

// Draws all the cells of one shade as a single path, with a stroke for each run of adjacent cells.
static void draw_shade(Html *page, const HeatMap *map, int shade) {
    html(page, "<path class=h%d d=\"", shade);
    for (int64_t layer = 0; layer < map->layers; layer++) {
        const double *row = map->ratios + layer * map->experts;
        int64_t previous_end = 0;
        for (int64_t e = 0; e < map->experts; e++) {
            const int64_t start = e;
            while (e < map->experts && shade_of(row[e]) == shade)
                e++;
            if (e == start)
                continue;
            if (previous_end)
                html(page, "m%lld 0", (long long)(start - previous_end));
            else
                html(page, "M%lld %lld.5", (long long)start, (long long)layer);
            html(page, "h%lld", (long long)(e - start));
            previous_end = e;
        }
    }
    html(page, "\"/>\n");
}

static void draw_cells(Html *page, const HeatMap *map) {
    const long long experts = map->experts, layers = map->layers;
    html(page,
         "<svg class=cells viewBox=\"0 0 %lld %lld\" preserveAspectRatio=none>"
         "<rect class=h%d width=%lld height=%lld />\n",
         experts, layers, BALANCED_SHADE, experts, layers);
    for (int shade = 0; shade < SHADE_COUNT; shade++) {
        if (shade != BALANCED_SHADE)
            draw_shade(page, map, shade);
    }
    html(page, "<path class=gaps d=\"");
    for (long long i = 1; layers <= MAX_GRID_CELLS / 2 && i < layers; i++)
        html(page, "M0 %lldh%lld", i, experts);
    for (long long i = 1; experts <= MAX_GRID_CELLS && i < experts; i++)
        html(page, "M%lld 0v%lld", i, layers);
    html(page, "\"/></svg>\n");
}

static void draw_labels(Html *page, const HeatMap *map, int64_t height) {
    const int64_t stride = ceil_div(LABEL_PIXELS * map->layers, height);
    html(page, "<g class=y>");
    for (int64_t i = 0; i < map->layers; i += stride)
        html(page, "<text x=-7 y=%.4g%% dy=4>%s</text>",
             100 * ((double)i + 0.5) / (double)map->layers, map->layer_names[i].text);
    html(page, "</g>\n<g class=x>");
    const ChartAxis x = axis_integer(0, map->experts - 1);
    const bool names_all = map->experts <= 16;
    for (int i = 0; i < (names_all ? map->experts : x.count); i++) {
        const double expert = names_all ? i : x.ticks[i];
        html(page, "<text x=%.4g%% y=100%% dy=16>%.0f</text>",
             100 * (expert + 0.5) / (double)map->experts, expert);
    }
    html(page,
         "<text class=name x=50%% y=100%% dy=32>expert</text></g>\n"
         "<text class=\"name side\" transform=\"rotate(-90)\" x=%lld y=-42>layer</text>",
         (long long)-height / 2);
}

static void draw_scale(Html *page) {
    enum { CELL = 28 };
    html(page,
         "<ul class=legend><li><svg class=key width=12 height=12><rect class=h0 width=12 height=12 "
         "rx=2 /></svg>no tokens</li><li><svg class=\"scale x\" width=%d height=28>",
         CELL * (SHADE_COUNT - 1));
    for (int i = 1; i < SHADE_COUNT; i++)
        html(page, "<rect class=h%d x=%d y=2 width=%d height=12 /><text x=%d y=27>%s</text>", i,
             CELL * (i - 1), CELL, CELL * i, SHADES[i].label);
    html(page, "</svg>× the mean load</li></ul>\n");
}

static void heat_map_draw(Html *page, const HeatMap *map) {
    const int64_t height = map->layers * max_i64(2, min_i64(30, 480 / map->layers));
    html(page, "<figure class=\"heat%s\">", map->experts > MAX_GRID_CELLS ? " wide" : "");
    page_caption(page, map->title, map->unit);
    html(page,
         "<div class=scroll><div class=frame><svg class=plot width=100%% height=%lld role=img "
         "aria-label=\"%s\" data-layers=\"",
         (long long)height, map->title);
    for (int64_t i = 0; i < map->layers; i++)
        html(page, "%s%s", i ? "," : "", map->layer_names[i].text);
    html(page, "\" data-percents=\"");
    for (int64_t i = 0; i < map->layers * map->experts; i++)
        html(page, "%s%.0f", i ? "," : "", 100 * map->ratios[i]);
    html(page, "\">\n");
    draw_cells(page, map);
    draw_labels(page, map, height);
    html(page, "</svg></div></div>\n");
    draw_scale(page);
    html(page, "</figure>\n");
}

enum { MAX_EXPERTS_SIDE_BY_SIDE = 64 };

// The rows are the model's MoE layers, and then the MTP layers.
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
            draw_period(page, run, "Start of the run", &loads->periods[0]);
        LoadPeriod recent = loads_recent(loads);
        draw_period(page, run, runs->count > 1 ? run->name : "Recent steps", &recent);
        free(recent.tokens);
    }
    html(page, "</div>\n");
}

static void draw_balance(Html *page, const Runs *runs) {
    LineChart imbalance_chart = step_chart(runs, "Maximum expert load",
                                           runs->count > 1 ? "× the mean load, in the worst layer"
                                                           : "× the mean load",
                                           RANGE_WITH_REFERENCE),
              idle = step_chart(runs, "Idle experts", "% with no token in a step", RANGE_FROM_ZERO);
    imbalance_chart.reference = 1;
    imbalance_chart.reference_name = "balanced";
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
            page_missing_data(
                page, run_label(runs, i),
                "No expert loads have been recorded. To record them at every step, set",
                "log.expert_load_every=1");
    }
}
