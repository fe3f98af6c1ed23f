#include "train/divergence.h"

#include <math.h>

#include "base/util.h"

enum { AVERAGED_STEPS = 32, TIMES_GUESSING = 10 };

// The margin is one nat, or a quarter of a high loss. It is wider for an average of few steps,
// which may be low by chance.
void divergence_add(Divergence *d, double loss) {
    d->high_in_a_row = d->steps && loss > d->limit ? d->high_in_a_row + 1 : 0;
    const double count = (double)min_i64(++d->steps, AVERAGED_STEPS);
    d->mean += (loss - d->mean) / count;
    const double limit = d->mean + fmax(1, d->mean / 4) + 2 / count;
    d->limit = d->steps == 1 ? limit : fmin(d->limit, limit);
}

bool divergence_is_sustained(const Divergence *d) {
    return d->high_in_a_row && d->mean > d->limit;
}

bool divergence_shows_in(const Divergence *d, double loss, int64_t vocab_size) {
    return !isfinite(loss) ||
           (d->steps && loss > fmax(d->limit, TIMES_GUESSING * log((double)vocab_size)));
}
