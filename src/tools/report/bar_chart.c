// Bar charts, and their two main uses: device memory and time per op.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tools/report/charts.h"

void bar_chart_begin(const BarChart *chart) {
    html(chart->page, "<figure>");
    page_caption(chart->page, chart->title, chart->unit);
    html(chart->page, "<div class=bars>\n");
}

static double percent(const BarChart *chart, double value) {
    return chart->full > 0 ? fmin(100, fmax(0, 100 * value / chart->full)) : 0;
}

void bar_chart_add(const BarChart *chart, Bar bar) {
    Html *page = chart->page;
    html(page, "<div class=\"%s\"><span>%s</span><svg width=100%% height=14 aria-hidden=true>",
         bar.label ? "" : "more", bar.label ? bar.label : "");
    if (bar.limit > 0)
        html(page, "<rect class=capacity width=%.3f%% height=14 />", percent(chart, bar.limit));
    double start = 0;
    for (int i = 0; i < (chart->names ? chart->parts : 1); i++) {
        if (!(bar.values[i] > 0))
            continue;
        html(page, "<rect class=\"part s%d\" x=%.3f%% width=%.3f%% height=14>", bar.style + i,
             percent(chart, start), percent(chart, bar.values[i]));
        if (chart->names)
            html(page, "<title>%s: %s</title>", chart->names[i], chart->format(bar.values[i]).text);
        html(page, "</rect>");
        start += bar.values[i];
    }
    if (bar.limit > 0)
        html(page, "<line class=limit x1=%.3f%% x2=%.3f%% y1=-4 y2=18 />",
             percent(chart, bar.limit), percent(chart, bar.limit));
    html(page, "</svg><b>%s</b><i>%s</i><small>%s</small></div>\n", bar.figure,
         bar.detail ? bar.detail : "", bar.remark ? bar.remark : "");
}

void bar_chart_end(const BarChart *chart) {
    Html *page = chart->page;
    html(page, "</div><ul class=legend>");
    for (int i = 0; chart->names && i < chart->parts; i++) {
        if (!chart->names[i])
            continue;
        html(page, "<li>");
        page_legend_key(page, i, KEY_BLOCK);
        html(page, "%s</li>", chart->names[i]);
    }
    if (chart->limit_name)
        html(page,
             "<li><svg class=key width=4 height=12><line class=limit x1=2 x2=2 y1=-1 y2=13 />"
             "</svg>%s</li>",
             chart->limit_name);
    html(page, "</ul></figure>\n");
}

_Static_assert((int)MEMORY_USES <= (int)COLORS, "each use needs a color");

// If the capacity exceeds the memory used by more than this factor, the capacity is not drawn,
// since the parts of each bar would be too thin to see.
enum { MAX_CAPACITY_RATIO = 8 };

static double total(const MemoryRow *row) {
    double sum = 0;
    for (int use = 0; use < MEMORY_USES; use++)
        sum += row->bytes[use];
    return sum;
}

static void draw_table(Html *page, const MemoryRow *rows, size_t count, const char *const *names) {
    html(page,
         "<details><summary>As a table</summary><div class=scroll><table><thead><tr><th></th>");
    for (int use = 0; use < MEMORY_USES; use++) {
        if (names[use])
            html(page, "<th>%s</th>", names[use]);
    }
    html(page, "<th>total</th></tr></thead><tbody>\n");
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        html(page, "<tr><th>%s</th>", row->label);
        for (int use = 0; use < MEMORY_USES; use++) {
            if (names[use])
                html(page, "<td>%s</td>",
                     row->bytes[use] > 0 ? format_bytes(row->bytes[use]).text : "–");
        }
        html(page, "<td>%s</td></tr>\n", format_bytes(total(row)).text);
    }
    html(page, "</tbody></table></div></details>\n");
}

void memory_chart_draw(Html *page, MemoryRow *rows, size_t count, const char *other) {
    const char *names[MEMORY_USES] = {0};
    double peak = 0, capacity = 0;
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        for (int use = 0; use < MEMORY_USES; use++) {
            if (row->bytes[use] > 0)
                names[use] = use == USE_OTHER     ? other
                             : use == USE_STAGING ? "staging"
                                                  : memory_kind_name((MemoryKind)use);
        }
        peak = fmax(peak, total(row));
        capacity = fmax(capacity, row->capacity);
    }
    const bool shows_capacity = capacity > 0 && capacity <= MAX_CAPACITY_RATIO * peak;
    const BarChart chart = {page,
                            "Memory per device",
                            shows_capacity || capacity == 0
                                ? "peak"
                                : "peak; the capacity is too large to show at this scale",
                            shows_capacity ? fmax(peak, capacity) : peak,
                            names,
                            MEMORY_USES,
                            format_bytes,
                            shows_capacity ? "capacity" : NULL};
    bar_chart_begin(&chart);
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        char share[96] = "";
        if (row->capacity > 0)
            snprintf(share, sizeof share, "%s of %s",
                     format_percent(total(row) / row->capacity).text,
                     format_bytes(row->capacity).text);
        bar_chart_add(&chart, (Bar){row->label, row->bytes, 0, shows_capacity ? row->capacity : 0,
                                    format_bytes(total(row)).text, share});
    }
    bar_chart_end(&chart);
    draw_table(page, rows, count, names);
    for (size_t i = 0; i < count; i++)
        free(rows[i].label);
}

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

static int slowest_first(const void *a, const void *b) {
    const double first = ((const OpTime *)a)->seconds, second = ((const OpTime *)b)->seconds;
    return (first < second) - (first > second);
}

// Returns the time in `times` of the op order->ops[row]. If `row` equals `rows`, returns the step's
// time outside the first `rows` ops.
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
        const char *label = row < rows ? order.ops[row].name.text : "everything else";
        for (int run = 0; run < count; run++) {
            if (!all[run]->count)
                continue;
            draw_bar(&chart, label, run, time_of(all[run], &order, row, rows), all[run]->seconds);
            label = NULL;
        }
    }
    bar_chart_end(&chart);
}
