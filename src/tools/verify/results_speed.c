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

json_t *performance_changes(const Card *card, const json_t *evidence, Precision precision) {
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

static void put_speed(json_t *figures, const Evaluation *e, const RunFigures *run) {
    const double devices = number_in(json_object_get(e->evidence, "hardware"), "devices"),
                 rate = tokens_per_s(e->recipe, run->step_time_s);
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
static void evaluate_speed(Evaluation *e) {
    const json_t *first = json_object_iter_value(json_object_iter((json_t *)e->metrics));
    const size_t count = json_object_size(e->metrics);
    RunFigures all = run_figures(first, e->recipe);
    all.step_time_s = 0, all.skipped = all.nan_steps = 0;
    double fastest = INFINITY, slowest = 0, distance = 0;
    json_t *each = json_object(), *times = json_array(), *lines;
    const char *name;
    json_object_foreach ((json_t *)e->metrics, name, lines) {
        const RunFigures run = run_figures(lines, e->recipe);
        all.steps = run.steps == TIMED_STEPS ? all.steps : run.steps;
        all.step_time_s += run.step_time_s / (double)count;
        all.skipped += run.skipped, all.nan_steps += run.nan_steps;
        all.peak_bytes = max_i64(all.peak_bytes, run.peak_bytes);
        fastest = fmin(fastest, run.step_time_s), slowest = fmax(slowest, run.step_time_s);
        distance = fmax(distance, metrics_distance(first, lines, 1));
        json_t *own = json_object(), *time = json_real(run.step_time_s);
        put_speed(own, e, &run);
        json_object_set_new(each, name, own);
        if (!array_has(times, time))
            json_array_append(times, time);
        json_decref(time);
    }
    put_text(e->figures, "precision",
             (const char *[]){"fp32", "bf16", "mxfp8"}[e->recipe->precision]);
    put_speed(e->figures, e, &all);
    put_figure(e->figures, "spread", (slowest - fastest) / all.step_time_s);
    if (e->card->version > 1 && is_noisy(e->figures))
        e->unverified_reason =
            "its runs' step times differ by over 5%; time it again on a quiet machine";
    json_put_integer(e->figures, "tokens_per_step",
                     e->recipe->train.global_batch * e->recipe->train.seq_len);
    put_figure(e->figures, "flops_per_token", all.flops_per_token);
    put_text(e->figures, "flops_convention", convention(e->recipe));
    evaluate_stability(e, &all, TIMED_STEPS);
    if (count > 1) {
        criterion(e, json_array_size(times) == count, "no run is a copy of another");
        evaluate_agreement(e, distance, "the runs have the same");
    }
    json_object_set_new(e->figures, "runs", each);
    json_decref(times);
    append_text(e->differences, "only the first %d steps", TIMED_STEPS);
    if (!e->recipe->data.mock && !was_given(e, "text") && !was_recorded(e))
        append_text(e->differences, "generated text");
}

static void evaluate_performance(Evaluation *e, Precision precision) {
    json_t *tuned = performance_changes(e->card, e->evidence, precision);
    criterion(e, e->recipe->precision == precision && !json_array_size(tuned),
              "it is the card's recipe, untuned, in %s",
              precision == PRECISION_BF16 ? "BF16" : "MXFP8");
    json_decref(tuned);
    evaluate_speed(e);
    note_changes(e, "precision train.steps");
    if ((int64_t)json_object_size(e->metrics) < card_setup(e->card, "repeats"))
        e->unverified_reason = "it has fewer independent runs than setup.repeats";
}

void evaluate_bf16(Evaluation *e) {
    evaluate_performance(e, PRECISION_BF16);
}

void evaluate_mxfp8(Evaluation *e) {
    evaluate_performance(e, PRECISION_MXFP8);
}

void evaluate_tuning(Evaluation *e) {
    json_object_set_new(e->figures, "settings",
                        recipe_changes(e->card->recipe_text, text_in(e->evidence, "recipe"),
                                       (ChangeRule){"train.steps", .counts_open = true}));
    evaluate_speed(e);
    if (e->card->version > 1)
        note_changes(e, "train.steps");
}
