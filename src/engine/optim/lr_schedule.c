#include "engine/optim/lr_schedule.h"

#include <math.h>

// A value below 1 is a fraction of the run's `steps`. Any other value is a number of steps.
static int64_t length_in_steps(double steps_or_share, int64_t steps) {
    return llround(steps_or_share < 1 ? steps_or_share * (double)steps : steps_or_share);
}

static ScheduleState position(const OptimizerSettings *settings, ScheduleState start, int64_t step,
                              int64_t steps) {
    if (step <= start.step)
        return start;
    // An unfinished warm-up continues at the slope it would have in a new run of `steps` steps.
    const double left = (1 - start.lr_fraction) * (double)length_in_steps(settings->warmup, steps);
    const int64_t warmup = start.is_warm ? 0 : start.step + llround(left);
    if (step <= warmup) {
        const double progress = (double)(step - start.step) / (double)(warmup - start.step);
        return (ScheduleState){step, start.lr_fraction + (1 - start.lr_fraction) * progress,
                               step == warmup};
    }

    // If the run's length changed after the warm-up, the decay continues from the rate that it had
    // reached.
    const double peak = start.step && warmup <= start.step ? start.lr_fraction : 1,
                 minimum = fmin(settings->min_lr_ratio, peak);
    int64_t last_at_peak = max_i64(max_i64(warmup, start.step), 1);
    if (settings->schedule == SCHEDULE_WSD)
        last_at_peak = max_i64(last_at_peak, steps - length_in_steps(settings->decay, steps));
    if (settings->schedule == SCHEDULE_CONSTANT || step <= last_at_peak)
        return (ScheduleState){step, peak, true};

    const double progress = (double)(step - last_at_peak) / (double)(steps - last_at_peak);
    const double height =
        settings->schedule == SCHEDULE_COSINE ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return (ScheduleState){step, minimum + (peak - minimum) * height, true};
}

ScheduleState schedule_position(const EngineSettings *settings, ScheduleState start, int64_t step) {
    // The indexer's warm-up starts after `before` steps, and the schedule does not count its
    // `pause` steps.
    const int64_t before = settings->indexer.dense_steps, steps = settings->train.steps;
    const int64_t pause = max_i64(0, min_i64(settings->indexer.warmup_steps, steps - before));
    return position(&settings->optimizer, start,
                    step > before ? max_i64(step - pause, before) : step, steps - pause);
}

double learning_rate_at(const EngineSettings *settings, ScheduleState start, int64_t step) {
    return dsa_phase_at(settings, step) == PHASE_INDEXER_WARMUP
               ? settings->indexer.warmup_lr
               : settings->optimizer.lr * schedule_position(settings, start, step).lr_fraction;
}
