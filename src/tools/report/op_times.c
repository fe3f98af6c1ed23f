#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/parallel/p2p.h"
#include "tools/report/charts.h"
#include "tools/report/page.h"

enum { MAX_ROWS = 16 };

static int index_of(const OpTimes *times, const char *name) {
    int i = 0;
    while (i < times->count && strncmp(times->ops[i].name.text, name, sizeof(ShortText) - 1) != 0)
        i++;
    return i;
}

void op_times_add(OpTimes *times, const char *name, OpTime time) {
    const int i = index_of(times, name);
    if (i == MAX_OP_NAMES || !(time.seconds > 0))
        return;
    OpTime *sum = &times->ops[i];
    if (i == times->count)
        snprintf(times->ops[times->count++].name.text, sizeof(ShortText), "%s", name);
    sum->seconds += time.seconds;
    sum->roofline_seconds += time.roofline_seconds;
}

static void add_event(OpTimes *times, json_t *event) {
    const char *name, *category;
    OpTime time = {0};
    if (json_unpack(event, "{s:s, s:s, s:F, s?{s?F}}", "name", &name, "cat", &category, "dur",
                    &time.seconds, "args", "roofline_us", &time.roofline_seconds) != 0)
        return;
    time.seconds /= 1e6;
    time.roofline_seconds /= 1e6;
    if (strcmp(category, "op") == 0) {
        op_times_add(times, name, time);
    } else if (strcmp(name, WAIT_SPAN) == 0) {
        op_times_add(times, "waiting for ranks", time);
    } else if (starts_with(name, "step ")) {
        times->seconds = time.seconds;
        times->step = strtoll(name + strlen("step "), NULL, 10);
    }
}

// A trace has an event to a line, and may be far too large to parse whole.
bool op_times_read(OpTimes *times, const char *path, Error *error) {
    FILE *stream = fopen(path, "re");
    if (!stream)
        return fail_input(error, "cannot read %s: %s", path, strerror(errno));
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, stream) > 0;) {
        json_t *event = json_loads(line, JSON_DISABLE_EOF_CHECK | JSON_DECODE_INT_AS_REAL, NULL);
        add_event(times, event);
        json_decref(event);
    }
    free(line);
    fclose(stream);
    if (times->count && times->seconds > 0)
        return true;
    times->count = 0;
    return fail_input(error, "%s is not a whole trace as Moxie writes it", path);
}

static int slowest_first(const void *a, const void *b) {
    const double first = ((const OpTime *)a)->seconds, second = ((const OpTime *)b)->seconds;
    return (first < second) - (first > second);
}

// The row after the first `rows` of `order` has what they leave of the step.
static OpTime time_of(const OpTimes *times, const OpTimes *order, int row, int rows) {
    if (row < rows) {
        const int i = index_of(times, order->ops[row].name.text);
        return i < times->count ? times->ops[i] : (OpTime){0};
    }
    double rest = times->seconds;
    for (int i = 0; i < times->count; i++)
        rest -= index_of(order, times->ops[i].name.text) < rows ? times->ops[i].seconds : 0;
    return (OpTime){.seconds = fmax(0, rest)};
}

static void draw_bar(const BarChart *chart, const char *label, int style, OpTime time,
                     double step_seconds) {
    char detail[128], roofline[64] = "";
    if (time.roofline_seconds > 0)
        snprintf(roofline, sizeof roofline, "%.0f%% of roofline",
                 100 * time.roofline_seconds / time.seconds);
    snprintf(detail, sizeof detail, "%.1f%%", 100 * time.seconds / step_seconds);
    bar_chart_add(chart, (Bar){label, &time.seconds, style,
                               .figure = time.seconds > 0 ? format_seconds(time.seconds).text : "–",
                               .detail = time.seconds > 0 ? detail : "", .remark = roofline});
}

void op_times_draw(Html *page, const char *title, const char *unit, const OpTimes *const *all,
                   int count) {
    OpTimes order = {0};
    for (int run = 0; run < count; run++) {
        for (int i = 0; i < all[run]->count; i++)
            op_times_add(&order, all[run]->ops[i].name.text, all[run]->ops[i]);
    }
    qsort(order.ops, (size_t)order.count, sizeof *order.ops, slowest_first);
    const int rows = (int)min_i64(order.count, MAX_ROWS);
    BarChart chart = {page, title, unit};
    for (int i = 0; i < (rows + 1) * count; i++)
        chart.full = fmax(chart.full, time_of(all[i % count], &order, i / count, rows).seconds);
    bar_chart_begin(&chart);
    for (int row = 0; row <= rows; row++) {
        const char *label = row < rows ? order.ops[row].name.text : "all else";
        for (int run = 0; run < count; run++) {
            if (!all[run]->count)
                continue;
            draw_bar(&chart, label, run, time_of(all[run], &order, row, rows), all[run]->seconds);
            label = NULL;
        }
    }
    bar_chart_end(&chart);
}
