#include <math.h>
#include <stdlib.h>

#include "tools/report/charts.h"
#include "tools/report/page.h"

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
        html(page, "<rect class=room width=%.3f%% height=14 />", percent(chart, bar.limit));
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

_Static_assert((int)MEMORY_USES <= (int)COLORS, "each use needs a colour");

// Beyond this ratio of capacity to need, the parts would be too thin to see.
enum { MAX_CAPACITY_RATIO = 8 };

static double total(const MemoryRow *row) {
    double sum = 0;
    for (int use = 0; use < MEMORY_USES; use++)
        sum += row->bytes[use];
    return sum;
}

static void draw_table(Html *page, const MemoryRow *rows, size_t count, const char *const *names) {
    html(page,
         "<details><summary>In figures</summary><div class=scroll><table><thead><tr><th></th>");
    for (int use = 0; use < MEMORY_USES; use++) {
        if (names[use])
            html(page, "<th>%s</th>", names[use]);
    }
    html(page, "<th>in all</th></tr></thead><tbody>\n");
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
    double peak_rank = 0, capacity = 0;
    for (const MemoryRow *row = rows; row < rows + count; row++) {
        for (int use = 0; use < MEMORY_USES; use++) {
            if (row->bytes[use] > 0)
                names[use] = use == USE_OTHER     ? other
                             : use == USE_STAGING ? "staging"
                                                  : memory_kind_name((MemoryKind)use);
        }
        peak_rank = fmax(peak_rank, total(row));
        capacity = fmax(capacity, row->capacity);
    }
    const bool shows_capacity = capacity > 0 && capacity <= MAX_CAPACITY_RATIO * peak_rank;
    const BarChart chart = {page,
                            "Memory of a device",
                            shows_capacity || capacity == 0
                                ? "at its peak"
                                : "at its peak; the capacity is far beyond the scale",
                            shows_capacity ? fmax(peak_rank, capacity) : peak_rank,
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
