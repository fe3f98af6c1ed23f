#include "tools/report/bar_chart.h"

#include <math.h>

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
