#include "tools/report/axis.h"

#include <math.h>
#include <stdio.h>

#include "tools/report/numbers.h"

// The least of 1, 2, 5, 10, 20 and so on, at any power of ten, that is not below `gap`.
static double round_gap(double gap) {
    const double power = pow(10, floor(log10(gap))), ratio = gap / power * (1 - 1e-9);
    return power * (ratio <= 1 ? 1 : ratio <= 2 ? 2 : ratio <= 5 ? 5 : 10);
}

// The labels of an axis share the unit that suits its `largest`, and tell ticks `gap` apart.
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
        if (tick <= min || i == 0) // the ticks before it are not needed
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
