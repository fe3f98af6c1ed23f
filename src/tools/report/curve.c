#include "tools/report/curve.h"

#include <math.h>

#include "base/util.h"

// Values are clamped to these magnitudes, so that sums and axis ranges stay finite.
static const double MAX_MAGNITUDE = 1e100, MIN_MAGNITUDE = 1e-100;

static int64_t entries(const Bin *bin) {
    return bin->count + bin->gaps;
}

static void merge(Bin *bin, Bin later) {
    if (!entries(bin)) {
        *bin = later;
    } else if (entries(&later)) {
        *bin = (Bin){bin->first,
                     later.last,
                     bin->count + later.count,
                     bin->gaps + later.gaps,
                     bin->sum + later.sum,
                     fmin(bin->min, later.min),
                     fmax(bin->max, later.max)};
    }
}

static void widen(Curve *curve) {
    for (int i = 1; i < curve->used; i++) {
        merge(&curve->bins[i / 2], curve->bins[i]);
        curve->bins[i] = (Bin){0};
    }
    curve->used = (curve->used + 1) / 2;
    curve->width *= 2;
}

void curve_add(Curve *curve, int64_t x, double value) {
    if (!curve->width)
        curve->origin = x, curve->width = 1;
    else
        REQUIRE(x > curve->whole.last);
    while ((x - curve->origin) / curve->width >= CURVE_BINS)
        widen(curve);
    const bool finite = isfinite(value);
    value = !finite                       ? NAN
            : fabs(value) < MIN_MAGNITUDE ? 0
                                          : fmax(-MAX_MAGNITUDE, fmin(value, MAX_MAGNITUDE));
    const Bin one = {x, x, finite, !finite, finite ? value : 0, value, value};
    curve->recent[entries(&curve->whole) % RECENT_VALUES] = value;
    curve->used = (int)((x - curve->origin) / curve->width) + 1;
    merge(&curve->bins[curve->used - 1], one);
    merge(&curve->whole, one);
}

double curve_recent_mean(const Curve *curve, bool is_harmonic) {
    const int64_t count = min_i64(entries(&curve->whole), RECENT_VALUES);
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += is_harmonic ? 1 / curve->recent[i] : curve->recent[i];
    return !count ? NAN : is_harmonic ? (double)count / sum : sum / (double)count;
}

double curve_last(const Curve *curve) {
    const int64_t count = entries(&curve->whole);
    return count ? curve->recent[(count - 1) % RECENT_VALUES] : NAN;
}
