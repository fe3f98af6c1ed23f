#include "run/train/divergence.h"

#include <math.h>

#include "base/util.h"

enum { AVERAGED_STEPS = 32, TIMES_UNIFORM_LOSS = 10 };

// The limits are a moving average plus a margin. The margin is one nat or a quarter of the average,
// whichever is larger. The term 2 / count widens the margin in the first steps, when the average
// may be low by chance.
void divergence_add(Divergence *d, double loss) {
    const double count = (double)min_i64(++d->steps, AVERAGED_STEPS);
    d->mean += (loss - d->mean) / count;
    const bool is_high =
        (d->steps > 1 && loss > d->limit) || (d->mean_limit > 0 && d->mean > d->mean_limit);
    d->high_in_a_row = is_high ? d->high_in_a_row + 1 : 0;
    const double limit = d->mean + fmax(1, d->mean / 4) + 2 / count;
    d->limit = d->steps == 1 ? limit : fmin(d->limit, limit);
    if (d->steps >= AVERAGED_STEPS)
        d->mean_limit = d->mean_limit > 0 ? fmin(d->mean_limit, limit) : limit;
    // If the first batches were easy, `limit` may be too low. `mean_limit` ignores those early
    // averages, so it replaces `limit` once it is available and a step is not high.
    if (d->steps >= AVERAGED_STEPS && !is_high)
        d->limit = d->mean_limit;
}

bool divergence_has_lasted(const Divergence *d, int64_t steps) {
    return d->high_in_a_row >= steps && d->mean > d->limit;
}

bool divergence_in_val_loss(const Divergence *d, double loss, int64_t vocab_size) {
    return !isfinite(loss) ||
           (d->steps && loss > fmax(d->limit, TIMES_UNIFORM_LOSS * log((double)vocab_size)));
}
