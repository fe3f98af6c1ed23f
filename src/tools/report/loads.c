#include "tools/report/loads.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

static bool has_shape(const json_t *table, int64_t layers, int64_t experts) {
    bool ok = layers > 0 && experts > 0 && (int64_t)json_array_size(table) == layers;
    for (int64_t i = 0; ok && i < layers; i++)
        ok = (int64_t)json_array_size(json_array_get(table, (size_t)i)) == experts;
    return ok;
}

static LoadPeriod empty_period(const ExpertLoads *loads, int64_t step) {
    return (LoadPeriod){step, step, 0,
                        allocate((size_t)(loads->layers * loads->experts), sizeof(double))};
}

static void merge(const ExpertLoads *loads, LoadPeriod *period, const LoadPeriod *later) {
    period->last_step = later->last_step;
    period->records += later->records;
    for (int64_t i = 0; i < loads->layers * loads->experts; i++)
        period->tokens[i] += later->tokens[i];
}

static LoadPeriod *period_for(ExpertLoads *loads, int64_t step) {
    if (loads->used && loads->periods[loads->used - 1].records < loads->period_records)
        return &loads->periods[loads->used - 1];
    if (loads->used == LOAD_PERIODS) {
        for (int i = 0; i < LOAD_PERIODS; i += 2) {
            merge(loads, &loads->periods[i], &loads->periods[i + 1]);
            free(loads->periods[i + 1].tokens);
            loads->periods[i / 2] = loads->periods[i];
        }
        loads->used /= 2;
        loads->period_records *= 2;
    }
    loads->periods[loads->used] = empty_period(loads, step);
    return &loads->periods[loads->used++];
}

void loads_add(ExpertLoads *loads, int64_t step, const json_t *table) {
    if (!loads->used) {
        loads->layers = (int64_t)json_array_size(table);
        loads->experts = (int64_t)json_array_size(json_array_get(table, 0));
        loads->period_records = 1;
    }
    if (!has_shape(table, loads->layers, loads->experts))
        return;
    LoadPeriod *period = period_for(loads, step);
    period->last_step = step;
    period->records++;
    double worst = NAN, sum = 0, busy_layers = 0, idle = 0;
    for (int64_t layer = 0; layer < loads->layers; layer++) {
        const json_t *row = json_array_get(table, (size_t)layer);
        double all = 0, max = 0;
        for (int64_t e = 0; e < loads->experts; e++) {
            const double tokens =
                fmax(0, (double)json_integer_value(json_array_get(row, (size_t)e)));
            period->tokens[layer * loads->experts + e] += tokens;
            all += tokens;
            max = fmax(max, tokens);
            idle += tokens == 0;
        }
        if (all > 0) {
            const double imbalance = max * (double)loads->experts / all;
            worst = fmax(worst, imbalance);
            sum += imbalance;
            busy_layers++;
        }
    }
    if (busy_layers > 0) {
        curve_add(&loads->worst, step, worst);
        curve_add(&loads->mean, step, sum / busy_layers);
    }
    curve_add(&loads->idle, step, 100 * idle / (double)(loads->layers * loads->experts));
}

LoadPeriod loads_recent(const ExpertLoads *loads) {
    REQUIRE(loads->used);
    const int first = loads->used > 1 ? loads->used - 2 : 0;
    LoadPeriod sum = empty_period(loads, loads->periods[first].first_step);
    for (int i = first; i < loads->used; i++)
        merge(loads, &sum, &loads->periods[i]);
    return sum;
}

void loads_free(ExpertLoads *loads) {
    for (int i = 0; i < loads->used; i++)
        free(loads->periods[i].tokens);
    loads->used = 0;
}
