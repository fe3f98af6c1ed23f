// Line charts against steps or layers, and the ticks and labels of their axes.
#include <math.h>

#include "tools/report/charts.h"

// Rounds `gap` up to 1, 2 or 5 times a power of ten.
static double round_gap(double gap) {
    const double power = pow(10, floor(log10(gap))), ratio = gap / power * (1 - 1e-9);
    return power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
}

// Formats a tick's label. All labels of an axis use the suffix (k, M, G) of its `largest` value,
// and enough digits to distinguish ticks that are `gap` apart.
static ShortText label(double value, double largest, double gap) {
    static const char *const PREFIXES[] = {"", "k", "M", "G"};
    const int power = (int)floor(log10(largest) + 1e-9), last = (int)floor(log10(gap) + 1e-9);
    const bool is_extreme = power < -3 || power > 11;
    const int thousands = is_extreme || power < 4 ? 0 : power / 3,
              shift = is_extreme ? power : 3 * thousands,
              decimals = (int)max_i64(0, min_i64(shift - last, 12));
    char printed[32] = "0";
    if (value != 0 && is_extreme)
        snprintf(printed, sizeof printed, "%.*fe%d", decimals, value / pow(10, shift), shift);
    else if (value != 0)
        snprintf(printed, sizeof printed, "%.*f%s", decimals, value / pow(10, shift),
                 PREFIXES[thousands]);
    return shorten_number(printed);
}

static void add_tick(ChartAxis *axis, double value, double largest, double gap) {
    REQUIRE(axis->count < MAX_TICKS);
    axis->ticks[axis->count] = value;
    axis->labels[axis->count++] = label(value, largest, gap);
}

static void add_even_ticks(ChartAxis *axis, double gap) {
    const double largest = fmax(fabs(axis->min), fabs(axis->max));
    const int64_t last = (int64_t)floor(axis->max / gap + 1e-6);
    for (int64_t i = (int64_t)ceil(axis->min / gap - 1e-6); i <= last; i++)
        add_tick(axis, (double)i * gap, largest, gap);
}

ChartAxis axis_linear(double min, double max) {
    const double size = fmax(fabs(min), fabs(max));
    if (size < 1e-100) {
        min = 0, max = 1;
    } else if (max - min < 1e-6 * size) {
        min -= size / 20, max += size / 20;
    }
    const double gap = round_gap((max - min) / 6);
    ChartAxis axis = {floor(min / gap + 1e-9) * gap, ceil(max / gap - 1e-9) * gap};
    add_even_ticks(&axis, gap);
    return axis;
}

ChartAxis axis_logarithmic(double min, double max) {
    const int first = (int)floor(log10(min)), last = (int)floor(log10(max)) + 1;
    const double decades = log10(max) - log10(min);
    const int stride = (int)ceil_div(last - first, 6), parts = decades < 1.7 ? 3 : 1;
    ChartAxis axis = {.logarithmic = true};
    for (int i = 0; axis.max < max || axis.count < 2; i++) {
        const int power = first + i / parts * stride;
        const double unit = pow(10, power), tick = unit * (double[]){1, 2, 5}[i % parts];
        if (tick <= min || i == 0) // Drop the ticks below this one.
            axis.min = tick, axis.count = 0;
        add_tick(&axis, tick, tick, unit);
        axis.max = tick;
    }
    return axis;
}

ChartAxis axis_integer(int64_t first, int64_t last) {
    ChartAxis axis = {(double)first, (double)max_i64(last, first + 1)};
    add_even_ticks(&axis, fmax(1, round_gap((axis.max - axis.min) / 6)));
    return axis;
}

double axis_position(const ChartAxis *axis, double value) {
    if (axis->logarithmic)
        return (log(value) - log(axis->min)) / (log(axis->max) - log(axis->min));
    return (value - axis->min) / (axis->max - axis->min);
}

enum {
    WIDTH = 2000, // the SVG viewBox, in which coordinates are integers
    HEIGHT = 1000,
    MAX_DOTS = 40,        // more dots than this would hide the line
    LOGARITHMIC_SPAN = 20 // the max/min ratio above which an axis is logarithmic
};

typedef struct {
    Html *page;
    const LineChart *chart;
    ChartAxis x, y;
} Plot;

void line_chart_add(LineChart *chart, ChartLine line) {
    REQUIRE(chart->count < COLORS);
    if (line.curve->used)
        chart->lines[chart->count++] = line;
}

static bool is_in_view(const LineChart *chart, const Bin *bin) {
    return bin->first >= chart->first_x;
}

// The bins of a curve that are in view and have values.
typedef struct {
    const Bin *bins[CURVE_BINS];
    bool starts[CURVE_BINS + 1]; // whether a point starts a segment (after non-finite values)
    int count;
} Points;

static Points points_of(const LineChart *chart, const Curve *curve) {
    Points points = {.starts = {true}};
    for (const Bin *bin = curve->bins; bin < curve->bins + curve->used; bin++) {
        if (bin->count && is_in_view(chart, bin))
            points.bins[points.count++] = bin;
        else if (bin->gaps)
            points.starts[points.count] = true;
    }
    points.starts[points.count] = true;
    return points;
}

static ChartAxis value_axis(const LineChart *chart) {
    double min = NAN, max = NAN, highest_mean = 0;
    for (const ChartLine *line = chart->lines; line < chart->lines + chart->count; line++) {
        const Points points = points_of(chart, line->curve);
        for (int i = 0; i < points.count; i++) {
            min = fmin(min, points.bins[i]->min);
            max = fmax(max, points.bins[i]->max);
        }
        if (points.count)
            highest_mean = fmax(highest_mean, bin_mean(&line->curve->whole));
    }
    if (isnan(min))
        return axis_linear(0, 1);
    if (chart->range == RANGE_WITH_REFERENCE)
        return axis_linear(fmin(min, chart->reference), fmax(max, chart->reference));
    // A RANGE_FROM_ZERO axis becomes logarithmic only if a spike is over 8 times the highest mean
    // of any line, since a linear axis would then flatten the other values.
    const double limit = chart->range == RANGE_FITTED ? LOGARITHMIC_SPAN * min : 8 * highest_mean;
    if (min > 0 && max > limit)
        return axis_logarithmic(min, max);
    return axis_linear(chart->range == RANGE_FROM_ZERO ? fmin(min, 0) : min, max);
}

static double x_percent(const Plot *plot, double x) {
    return 100 * axis_position(&plot->x, x);
}

static double y_percent(const Plot *plot, double y) {
    return 100 * (1 - axis_position(&plot->y, y));
}

static void draw_axes(const Plot *plot) {
    Html *page = plot->page;
    const LineChart *chart = plot->chart;
    html(page, "<g class=y>");
    for (int i = 0; i < plot->y.count; i++) {
        const double y = y_percent(plot, plot->y.ticks[i]);
        html(page, "<line x2=100%% y1=%.4g%% y2=%.4g%% /><text x=-7 y=%.4g%% dy=4>%s</text>", y, y,
             y, plot->y.labels[i].text);
    }
    html(page, "</g>\n<g class=x><line x2=100%% y1=100%% y2=100%% />");
    for (int i = 0; i < plot->x.count; i++)
        html(page, "<svg x=%.4g%% y=100%%><line y2=4 /><text y=17>%s</text></svg>",
             x_percent(plot, plot->x.ticks[i]), plot->x.labels[i].text);
    html(page, "<text class=name x=50%% y=100%% dy=33>%s</text></g>\n",
         chart->x_name ? chart->x_name : "step");
}

static bool shows_reference(const Plot *plot) {
    const LineChart *chart = plot->chart;
    return chart->reference_name && chart->reference >= plot->y.min &&
           chart->reference <= plot->y.max;
}

typedef struct {
    long long x, y;
} PathPoint;

// Points are written relative to the previous point, which takes fewer digits.
static void add_path_point(const Plot *plot, PathPoint *previous, const Bin *bin, double value,
                           bool starts) {
    const PathPoint to = {llround(x_percent(plot, bin_middle(bin)) * WIDTH / 100),
                          llround(y_percent(plot, value) * HEIGHT / 100)};
    if (starts)
        html(plot->page, "M%lld %lldl0 0", to.x, to.y);
    else
        html(plot->page, " %lld %lld", to.x - previous->x, to.y - previous->y);
    *previous = to;
}

static bool has_band(const Points *points) {
    for (int i = 0; i < points->count; i++) {
        if (points->bins[i]->count > 1)
            return true;
    }
    return false;
}

static void open_layer(const Plot *plot, const ChartLine *line, const char *kind) {
    html(plot->page,
         "<svg class=s%d data-line=%d viewBox=\"0 0 %d %d\" preserveAspectRatio=none>"
         "<path class=\"%s\" d=\"",
         line->style, line->style, WIDTH, HEIGHT, kind);
}

// Outlines each segment's min-max band: forward along the maxima, and back along the minima.
static void draw_band(const Plot *plot, const ChartLine *line) {
    const Points p = points_of(plot->chart, line->curve);
    if (!has_band(&p))
        return;
    PathPoint previous = {0};
    open_layer(plot, line, "band");
    for (int i = 0, start = 0; i < p.count; i++) {
        start = p.starts[i] ? i : start;
        add_path_point(plot, &previous, p.bins[i], p.bins[i]->max, p.starts[i]);
        for (int back = i; p.starts[i + 1] && back >= start; back--)
            add_path_point(plot, &previous, p.bins[back], p.bins[back]->min, false);
    }
    html(plot->page, "\"/></svg>\n");
}

// Writes the tooltips' data. A bin of one value is written as its x and that value. A bin of
// several values is written as its first x, last x, mean, minimum and maximum.
static void write_values(Html *page, const Points *points) {
    for (int i = 0; i < points->count; i++) {
        const Bin *bin = points->bins[i];
        html(page, "%s%lld ", i ? "," : "", (long long)bin->first);
        if (bin->first == bin->last)
            html(page, "%.6g", bin->sum);
        else
            html(page, "%lld %.5g %.4g %.4g", (long long)bin->last, bin_mean(bin), bin->min,
                 bin->max);
    }
}

static void draw_line(const Plot *plot, const ChartLine *line) {
    Html *page = plot->page;
    const Points p = points_of(plot->chart, line->curve);
    PathPoint previous = {0};
    open_layer(plot, line, "line");
    for (int i = 0; i < p.count; i++)
        add_path_point(plot, &previous, p.bins[i], bin_mean(p.bins[i]), p.starts[i]);
    html(page, "\"/></svg>\n<g class=s%d data-line=%d data-name=\"%s\" data-values=\"", line->style,
         line->style, line->name);
    write_values(page, &p);
    html(page, "\">");
    for (int i = 0; i < p.count; i++) {
        if ((line->dots && p.count <= MAX_DOTS) || (p.starts[i] && p.starts[i + 1]))
            html(page, "<circle cx=%.4g%% cy=%.4g%% r=3 />", x_percent(plot, bin_middle(p.bins[i])),
                 y_percent(plot, bin_mean(p.bins[i])));
    }
    for (const Bin *bin = line->curve->bins; bin < line->curve->bins + line->curve->used; bin++) {
        if (bin->gaps && is_in_view(plot->chart, bin))
            html(page, "<text class=gap x=%.4g%% dy=-1>×</text>", x_percent(plot, bin_middle(bin)));
    }
    html(page, "</g>\n");
}

static void draw_legend(const Plot *plot) {
    Html *page = plot->page;
    const LineChart *chart = plot->chart;
    int64_t gaps = 0;
    html(page, "<ul class=legend>");
    for (const ChartLine *line = chart->lines; line < chart->lines + chart->count; line++) {
        for (const Bin *bin = line->curve->bins; bin < line->curve->bins + line->curve->used; bin++)
            gaps += is_in_view(chart, bin) ? bin->gaps : 0;
        if (!*line->name)
            continue;
        html(page, "<li data-line=%d>", line->style);
        page_legend_key(page, line->style, line->dots ? KEY_DOTS : KEY_LINE);
        html(page, "%s</li>", line->name);
    }
    if (shows_reference(plot) && *chart->reference_name)
        html(page,
             "<li><svg class=key width=22 height=12><line class=reference x2=22 y1=6 y2=6 "
             "/></svg>%s</li>",
             chart->reference_name);
    if (gaps)
        html(page, "<li><b class=gap>×</b> %s not finite</li>", format_grouped(gaps).text);
    html(page, "</ul>\n");
}

void line_chart_draw(Html *page, const LineChart *chart) {
    if (!chart->count)
        return;
    const Plot plot = {page, chart, axis_integer(chart->first_x, chart->last_x), value_axis(chart)};
    char unit[128];
    snprintf(unit, sizeof unit, "%s%s%s", chart->unit ? chart->unit : "",
             chart->unit && plot.y.logarithmic ? ", " : "", plot.y.logarithmic ? "log scale" : "");
    html(page, "<figure class=chart>");
    page_caption(page, chart->title, unit);
    html(page,
         "<div class=frame><svg class=plot width=100%% height=%d role=img aria-label=\"%s\" "
         "data-x=\"%.17g %.17g\">\n",
         chart->tall ? 270 : 160, chart->title, plot.x.min, plot.x.max);
    draw_axes(&plot);
    for (int i = 0; i < chart->count; i++)
        draw_band(&plot, &chart->lines[i]);
    if (shows_reference(&plot))
        html(page, "<line class=reference x2=100%% y1=%.4g%% y2=%.4g%% />",
             y_percent(&plot, chart->reference), y_percent(&plot, chart->reference));
    for (int i = 0; i < chart->count; i++)
        draw_line(&plot, &chart->lines[i]);
    html(page, "</svg></div>\n");
    draw_legend(&plot);
    html(page, "</figure>\n");
}
