// The judges of the timed runs.
#include <math.h>
#include <stdlib.h>

#include "tools/verify/changes.h"
#include "tools/verify/results.h"

// What the item itself sets, and what a launch settles for the place where it runs.
#define UNTUNED                                                                            \
    "precision train.steps indexer.dense_steps indexer.warmup_steps device train.threads " \
    "train.backend loss.chunk parallel.domain parallel.timeout env."

json_t *tuned_settings(const Card *card, const json_t *evidence, const char *ignored) {
    char *all = string_format(UNTUNED " %s", ignored);
    json_t *changes =
        recipe_changes(card->recipe_text, text_in(evidence, "recipe"), (ChangeRule){all});
    free(all);
    const double devices = number_in(json_object_get(evidence, "hardware"), "devices");
    if (card->recipe.cluster.devices && devices != (double)card->recipe.cluster.devices)
        append_text(changes, "it had %g devices, not %lld", devices,
                    (long long)card->recipe.cluster.devices);
    return changes;
}

json_t *canonical_changes(const Card *card, const json_t *evidence, Precision precision) {
    char *wanted = string_format("{precision: %s, indexer: {dense_steps: 0, warmup_steps: 0}}",
                                 precision == PRECISION_BF16 ? "bf16" : "mxfp8");
    json_t *changes = recipe_changes(wanted, text_in(evidence, "recipe"), (ChangeRule){"env."}),
           *tuned = tuned_settings(card, evidence, "");
    json_array_extend(changes, tuned);
    json_decref(tuned);
    free(wanted);
    return changes;
}

static const char *convention(const Recipe *recipe) {
    return dsa_phase_at(&recipe->engine, TIMED_STEPS) == PHASE_SPARSE
               ? "Megatron-Bridge's for DSA: attention absorbed, over the selected keys, and the "
                 "indexer; nothing for recomputation, the router or a padded vocabulary"
               : "Megatron-Bridge's for dense attention: not absorbed, and causal; nothing for "
                 "recomputation, the router or a padded vocabulary";
}

static void put_speed(json_t *figures, const Judgement *v, const RunFigures *run) {
    const double devices = number_in(json_object_get(v->evidence, "hardware"), "devices"),
                 rate = tokens_per_s(v->recipe, run->step_time_s);
    put_figure(figures, "step_time_s", run->step_time_s);
    put_figure(figures, "tokens_per_s", rate);
    put_figure(figures, "tokens_per_s_per_device", rate / devices);
    put_figure(figures, "model_tflops_per_device",
               tflops_per_device(run->flops_per_token, rate, devices));
}

bool is_noisy(const json_t *figures) {
    return number_in(figures, "spread") > 0.05;
}

// The figure is the mean of all the runs, so that no best one can be picked.
static void judge_speed(Judgement *v) {
    const json_t *first = json_object_iter_value(json_object_iter((json_t *)v->metrics));
    const size_t count = json_object_size(v->metrics);
    RunFigures all = run_figures(first, v->recipe);
    all.step_time_s = 0, all.skipped = all.nan_steps = 0;
    double fastest = INFINITY, slowest = 0, distance = 0;
    json_t *each = json_object(), *times = json_array(), *lines;
    const char *name;
    json_object_foreach ((json_t *)v->metrics, name, lines) {
        const RunFigures run = run_figures(lines, v->recipe);
        all.steps = run.steps == TIMED_STEPS ? all.steps : run.steps;
        all.step_time_s += run.step_time_s / (double)count;
        all.skipped += run.skipped, all.nan_steps += run.nan_steps;
        all.peak_bytes = max_i64(all.peak_bytes, run.peak_bytes);
        fastest = fmin(fastest, run.step_time_s), slowest = fmax(slowest, run.step_time_s);
        distance = fmax(distance, lines_distance(first, lines, 1));
        json_t *own = json_object(), *time = json_real(run.step_time_s);
        put_speed(own, v, &run);
        json_object_set_new(each, name, own);
        if (!array_has(times, time))
            json_array_append(times, time);
        json_decref(time);
    }
    put_text(v->figures, "precision",
             (const char *[]){"fp32", "bf16", "mxfp8"}[v->recipe->precision]);
    put_speed(v->figures, v, &all);
    put_figure(v->figures, "spread", (slowest - fastest) / all.step_time_s);
    if (v->card->version > 1 && is_noisy(v->figures))
        v->lacks = "its runs' step times differ by over 5%; time it again on a quiet machine";
    json_put_integer(v->figures, "tokens_per_step",
                     v->recipe->train.global_batch * v->recipe->train.seq_len);
    put_figure(v->figures, "flops_per_token", all.flops_per_token);
    put_text(v->figures, "flops_convention", convention(v->recipe));
    judge_health(v, &all, TIMED_STEPS);
    if (count > 1) {
        criterion(v, json_array_size(times) == count, "no run is a copy of another");
        judge_agreement(v, distance, "the runs have the same");
    }
    json_object_set_new(v->figures, "runs", each);
    json_decref(times);
    append_text(v->differences, "only the first %d steps", TIMED_STEPS);
    if (!v->recipe->data.mock && !was_given(v, "text") && !was_recorded(v))
        append_text(v->differences, "generated text");
}

static void judge_canonical(Judgement *v, Precision precision) {
    json_t *tuned = canonical_changes(v->card, v->evidence, precision);
    criterion(v, v->recipe->precision == precision && !json_array_size(tuned),
              "it is the card's recipe, untuned, in %s",
              precision == PRECISION_BF16 ? "BF16" : "MXFP8");
    json_decref(tuned);
    judge_speed(v);
    note_changes(v, "precision train.steps");
    if ((int64_t)json_object_size(v->metrics) < card_setup(v->card, "repeats"))
        v->lacks = "it has fewer independent runs than setup.repeats";
}

void judge_bf16(Judgement *v) {
    judge_canonical(v, PRECISION_BF16);
}

void judge_mxfp8(Judgement *v) {
    judge_canonical(v, PRECISION_MXFP8);
}

void judge_tuning(Judgement *v) {
    json_object_set_new(v->figures, "settings",
                        recipe_changes(v->card->recipe_text, text_in(v->evidence, "recipe"),
                                       (ChangeRule){"train.steps", .counts_open = true}));
    judge_speed(v);
    if (v->card->version > 1)
        note_changes(v, "train.steps");
}
