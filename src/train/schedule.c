#include "train/schedule.h"

#include <math.h>

static int64_t phase_length(double steps_or_share, int64_t steps) {
    return llround(steps_or_share < 1 ? steps_or_share * (double)steps : steps_or_share);
}

double learning_rate(const OptimizerSettings *settings, int64_t step, int64_t steps) {
    const int64_t warmup = phase_length(settings->warmup, steps);
    if (step <= warmup)
        return settings->lr * (double)step / (double)warmup;

    int64_t last_at_peak = max_i64(warmup, 1);
    if (settings->schedule == SCHEDULE_WSD)
        last_at_peak = max_i64(last_at_peak, steps - phase_length(settings->decay, steps));
    if (settings->schedule == SCHEDULE_CONSTANT || step <= last_at_peak)
        return settings->lr;

    const double progress = (double)(step - last_at_peak) / (double)(steps - last_at_peak);
    const double height =
        settings->schedule == SCHEDULE_COSINE ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return settings->lr * (settings->min_lr_ratio + (1 - settings->min_lr_ratio) * height);
}

double recipe_learning_rate(const Recipe *recipe, int64_t step) {
    if (recipe_stage(recipe, step) == STAGE_INDEXER_WARMUP)
        return recipe->indexer.warmup_lr;
    const int64_t before = recipe->indexer.dense_steps, steps = recipe->train.steps;
    const int64_t pause = max_i64(0, min_i64(recipe->indexer.warmup_steps, steps - before));
    return learning_rate(&recipe->optimizer, step > before ? step - pause : step, steps - pause);
}
