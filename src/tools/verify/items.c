#include "tools/verify/items.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"
#include "tools/verify/figures.h"
#include "tools/verify/portable.h"

// The settings that a run may change to train on real data. A trailing dot means a whole section.
#define LEARNING_SETTINGS "data. train.force_balance lora."

// The settings in which a run may differ from the card's recipe and still count as the card's own
// result, because the check or `moxie launch` chooses them. Any other difference makes it a tuning
// run.
#define UNTUNED_SETTINGS                                                                   \
    "precision train.steps indexer.dense_steps indexer.warmup_steps device train.threads " \
    "train.backend loss.chunk parallel.domain parallel.timeout env."

PRINTF_LIKE(3) static void criterion(ItemEvaluation *e, bool is_met, const char *format, ...) {
    char description[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
    json_object_set_new(e->criteria, description, json_boolean(is_met));
}

static double report_observed(ItemEvaluation *e, const char *key) {
    put_figure(e->figures, key, number_in(e->observed, key));
    return number_in(e->observed, key);
}

// Whether the runs were made elsewhere, and added with `moxie verify record`.
static bool was_recorded(const ItemEvaluation *e) {
    return json_is_true(json_object_get(e->observed, "recorded"));
}

// If the user gave no weights, the item used those of the short `pretrain` run. This adds that to
// the item's differences from real training.
static void note_substitute_weights(ItemEvaluation *e) {
    if (!card_input(e->card, "weights"))
        append_text(e->differences, "the weights come from %lld steps of pre-training",
                    (long long)card_setup(e->card, "steps"));
}

// A run added by `moxie verify record` had its files elsewhere, so only their names are compared.
static void note_other_input(ItemEvaluation *e, const char *role, const char *key,
                             char *const *paths, size_t count) {
    const json_t *names = json_object_get(card_input(e->card, role), "names");
    bool same = json_array_size(names) == count;
    for (size_t i = 0; same && i < count; i++) {
        const char *name = json_string_value(json_array_get(names, i));
        // For an input that is a folder, the card knows only the name of its link.
        same = name && ((starts_with(name, "given-") && !strchr(name, '/')) ||
                        strcmp(last_component(name), last_component(paths[i])) == 0);
    }
    if (!same)
        append_text(e->differences, "the run's %s is %s, which is not the card's input", key,
                    count ? last_component(*paths) : "unset");
}

// Adds to the differences each setting in which the runs differ from the card, except `ignored`.
static void note_changes(ItemEvaluation *e, const char *ignored) {
    const Recipe *r = e->recipe;
    if (was_recorded(e)) {
        note_other_input(e, "weights", "model.weights", &r->model_weights,
                         r->model_weights != NULL);
        if (!r->data.mock)
            note_other_input(e, "text", "data.path", r->data.path.items, r->data.path.count);
        if (card_input(e->card, "tokenizer"))
            note_other_input(e, "tokenizer", "data.tokenizer", &r->data.tokenizer,
                             r->data.tokenizer != NULL);
    }
    if (json_object_get(e->evidence, "recipe"))
        recipe_add_changes(e->differences, e->card->recipe_text, text_in(e->evidence, "recipe"),
                           (ChangeRule){ignored});
}

// Reports a run's losses and memory, and requires `steps` steps, all finite and none skipped.
static void evaluate_stability(ItemEvaluation *e, const RunFigures *run, int64_t steps) {
    const bool has_mtp = e->recipe->mtp.depth > 0;
    json_put_integer(e->figures, "steps", run->steps);
    put_figure(e->figures, "first_lm_loss", run->first_lm);
    put_figure(e->figures, "last_lm_loss", run->last_lm);
    if (has_mtp) {
        put_figure(e->figures, "first_mtp_loss", run->first_mtp);
        put_figure(e->figures, "last_mtp_loss", run->last_mtp);
    }
    json_put_integer(e->figures, "skipped_steps", run->skipped);
    json_put_integer(e->figures, "nan_steps", run->nan_steps);
    json_put_integer(e->figures, "peak_bytes", run->peak_bytes);
    criterion(e, run->steps == steps, "all %lld steps ran", (long long)steps);
    criterion(e, !run->nan_steps && run->last_lm > 0 && (!has_mtp || run->last_mtp > 0),
              "the %s and the gradient norm are finite at every step",
              has_mtp ? "LM and MTP losses" : "LM loss");
    criterion(e, !run->skipped, "no step was skipped");
}

// `distance` is the largest relative difference between the losses and gradient norms of two runs.
// It must be 0 wherever the back end is deterministic.
static void evaluate_agreement(ItemEvaluation *e, double distance, const char *subject) {
    const TrainSettings *train = &e->recipe->train;
    const bool is_exact = train->repeatable || train->device == DEVICE_CPU;
    put_figure(e->figures, "largest_difference", distance);
    criterion(e, distance <= (is_exact ? 0 : 0.01),
              "%s have the same losses and gradient norms, %s", subject,
              is_exact ? "bit for bit" : "within 1%");
}

static void evaluate_tensors(ItemEvaluation *e, const char *subject) {
    const double in = report_observed(e, "tensors_in"), out = report_observed(e, "tensors_out"),
                 same = report_observed(e, "tensors_unchanged");
    if (*text_in(e->observed, "first_changed"))
        put_text(e->figures, "first_changed", text_in(e->observed, "first_changed"));
    if (json_is_true(json_object_get(e->observed, "converted")))
        append_text(e->differences,
                    "the weights were first converted to the form that Moxie writes");
    criterion(e, in > 0 && out == in && same == in,
              "%s equal the imported tensors in name, dtype, shape and every bit", subject);
}

// FP32 rounding gives a relative error of about 1e-6. The limit is higher, because the reference
// may select a different key or expert when two top-k scores are nearly tied.
static const double FP32_ERROR = 1e-3;
static const double MIN_COSINE = 0.99;

static void evaluate_round_trip(ItemEvaluation *e) {
    note_substitute_weights(e);
    evaluate_tensors(e, "the exported tensors");
}

static void evaluate_forward_match(ItemEvaluation *e) {
    const json_t *o = e->observed;
    const double ours = number_in(o, "sum_of_squares"),
                 theirs = number_in(o, "reference_sum_of_squares"),
                 cosine = number_in(o, "sum_of_products") / sqrt(ours * theirs),
                 error = sqrt(number_in(o, "sum_of_squared_errors") / theirs);
    put_text(e->figures, "reference", text_in(o, "reference"));
    put_text(e->figures, "precision", text_in(o, "precision"));
    const double sequences = report_observed(e, "sequences");
    report_observed(e, "positions");
    report_observed(e, "same_top_token");
    put_figure(e->figures, "cosine", cosine);
    put_figure(e->figures, "relative_error", error);
    criterion(e, number_in(o, "same_next_token") == sequences,
              "every sequence predicts the same next token as the reference");
    criterion(e, cosine >= MIN_COSINE, "the cosine similarity of the logits is at least %g",
              MIN_COSINE);
    if (strcmp(text_in(o, "precision"), "bf16") != 0)
        criterion(e, error <= FP32_ERROR, "the relative error of the logits is at most %g",
                  FP32_ERROR);

    const ModelConfig *model = &e->recipe->model;
    if (!card_input(e->card, "weights"))
        append_text(e->differences, "the weights are randomly initialized from train.seed");
    if (model_has_indexer(model) && number_in(o, "seq_len") <= (double)model->index_topk)
        append_text(e->differences,
                    "no sequence is longer than the indexer's top-k, so attention is dense");
}

static void evaluate_inference(ItemEvaluation *e) {
    const json_t *ids = json_object_get(e->observed, "ids");
    report_observed(e, "prompt_tokens");
    json_put_integer(e->figures, "new_tokens", (int64_t)json_array_size(ids));
    put_text(e->figures, "text", text_in(e->observed, "text"));
    const double agreeing = report_observed(e, "agreeing_tokens");
    criterion(e, json_array_size(ids) && json_equal(ids, json_object_get(e->observed, "ids_again")),
              "two processes decode the same tokens");
    criterion(e, agreeing == (double)json_array_size(ids),
              "a full forward pass without the KV cache samples the same tokens");
    note_substitute_weights(e);
    append_text(e->differences, "decoding runs in FP32");
}

static const double MIN_LOSS_DECREASE = 1e-3;

static RunFigures figures_of(const ItemEvaluation *e, const char *run) {
    return run_figures(json_object_get(e->metrics, run), e->recipe);
}

static void note_data(ItemEvaluation *e, const char *role) {
    note_changes(e, LEARNING_SETTINGS);
    if (!card_input(e->card, role) && !was_recorded(e))
        append_text(e->differences, "the training data is generated %s", role);
}

// The loss must fall on held-out data. That data is the same before and after training, so the
// result does not depend on which batches were easy.
static void evaluate_learning(ItemEvaluation *e, int64_t steps, const char *role) {
    const RunFigures run = figures_of(e, "run");
    const json_t *first = first_held_out(json_object_get(e->metrics, "run"));
    const double before = was_recorded(e) ? number_in(first, "val_loss")
                                          : number_in(e->observed, "held_out_loss_before");
    evaluate_stability(e, &run, steps);
    if (was_recorded(e))
        put_figure(e->figures, "first_held_out_step", number_in(first, "step"));
    if (steps < e->recipe->train.steps)
        append_text(e->differences, "only the first %lld steps were run", (long long)steps);
    put_figure(e->figures, "held_out_loss_before", before);
    put_figure(e->figures, "held_out_loss", run.held_out);
    criterion(e, !e->recipe->data.mock && run.held_out <= before * (1 - MIN_LOSS_DECREASE),
              "the held-out loss fell by at least %g%%", MIN_LOSS_DECREASE * 100);
    note_data(e, role);
}

static void evaluate_pretrain(ItemEvaluation *e) {
    evaluate_learning(e, card_setup(e->card, "steps"), "text");
}

static void evaluate_resume(ItemEvaluation *e) {
    const json_t *stopped = json_object_get(e->metrics, "stopped"),
                 *resumed = json_object_get(e->metrics, "resumed");
    const size_t stop = (size_t)half_of_steps(e->card);
    const RunFigures run = figures_of(e, "resumed");
    evaluate_stability(e, &run, card_setup(e->card, "steps"));
    json_put_integer(e->figures, "stopped_after", (int64_t)json_array_size(stopped));

    // Equal losses do not prove that the run resumed, because a restart from step 1 would give them
    // too. But a restart would record new step times, so the metrics up to the stop must be
    // identical to the stopped run's.
    bool continued = json_array_size(stopped) == stop;
    for (size_t i = 0; continued && i < stop; i++)
        continued = json_equal(json_array_get(stopped, i), json_array_get(resumed, i));
    criterion(e, continued, "a new process resumed after step %zu, and repeated no step", stop);
    evaluate_agreement(e,
                       metrics_distance(resumed, json_object_get(e->metrics, "straight"), stop + 1),
                       "the resumed run and an uninterrupted run");
    note_data(e, "text");
}

static void evaluate_sft(ItemEvaluation *e) {
    note_substitute_weights(e);
    evaluate_learning(e, half_of_steps(e->card), "chats");
}

static void evaluate_long_context(ItemEvaluation *e) {
    const int64_t wanted = card_setup(e->card, "long_context");
    note_substitute_weights(e);
    json_put_integer(e->figures, "seq_len", e->recipe->train.seq_len);
    criterion(e, e->recipe->train.seq_len == wanted && !e->recipe->data.isolate_documents,
              "the sequences have %lld tokens", (long long)wanted);
    evaluate_learning(e, long_context_steps(e->card), "text");
}

static void evaluate_lora(ItemEvaluation *e) {
    const double base = number_in(e->observed, "lm_loss_before");
    note_substitute_weights(e);
    json_put_integer(e->figures, "rank", e->recipe->lora.rank);
    evaluate_learning(e, half_of_steps(e->card), "chats");
    criterion(
        e, e->recipe->lora.rank && fabs(figures_of(e, "run").first_lm - base) <= 0.01 * base,
        "with newly initialized adapters, the loss at step 1 is within 1%% of the base model's");
    evaluate_tensors(e, "the tensors exported without the adapters");
}

json_t *tuned_settings(const Card *card, const json_t *evidence) {
    const char *precision = item_for(text_in(evidence, "item"))->precision,
               *recipe = text_in(evidence, "recipe");
    json_t *changes = json_array();
    if (precision) { // A performance item's runs must use its precision and DSA's sparse phase.
        char *wanted =
            string_format("{precision: %s, indexer: {dense_steps: 0, warmup_steps: 0}}", precision);
        recipe_add_changes(changes, wanted, recipe, (ChangeRule){"env."});
        free(wanted);
    }
    recipe_add_changes(
        changes, card->recipe_text, recipe,
        (ChangeRule){precision ? UNTUNED_SETTINGS : UNTUNED_SETTINGS " " LEARNING_SETTINGS});
    const double devices = number_in(json_object_get(evidence, "hardware"), "devices");
    if (card->recipe.cluster.devices && devices != (double)card->recipe.cluster.devices)
        append_text(changes, "it had %g devices, not %lld", devices,
                    (long long)card->recipe.cluster.devices);
    return changes;
}

static const char *flops_convention(const Recipe *recipe) {
    if (!model_has_mla(&recipe->model))
        return "Megatron-Bridge's count for dense attention: causal grouped-query attention. "
               "Recomputation, the router and vocabulary padding are not counted.";
    return dsa_phase_at(&recipe->engine, TIMED_STEPS) == PHASE_SPARSE
               ? "Megatron-Bridge's count for DSA: absorbed MLA over the selected keys, plus the "
                 "indexer. Recomputation, the router and vocabulary padding are not counted."
               : "Megatron-Bridge's count for dense attention: causal MLA that is not absorbed. "
                 "Recomputation, the router and vocabulary padding are not counted.";
}

static const char *const PRECISIONS[] = {"fp32", "bf16", "mxfp8"};

static void put_speed(json_t *figures, const ItemEvaluation *e, const RunFigures *run) {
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

// The reported speed is the mean over all the runs, so that nobody can pick the best run.
static void evaluate_speed(ItemEvaluation *e) {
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
    put_text(e->figures, "precision", PRECISIONS[e->recipe->precision]);
    put_speed(e->figures, e, &all);
    put_figure(e->figures, "spread", (slowest - fastest) / all.step_time_s);
    if (e->card->version > 1 && is_noisy(e->figures))
        e->unverified_reason =
            "the runs' step times differ by more than 5%; run it again on a quiet machine";
    json_put_integer(e->figures, "tokens_per_step",
                     e->recipe->train.global_batch * e->recipe->train.seq_len);
    put_figure(e->figures, "flops_per_token", all.flops_per_token);
    put_text(e->figures, "flops_convention", flops_convention(e->recipe));
    evaluate_stability(e, &all, TIMED_STEPS);
    if (count > 1) {
        criterion(e, json_array_size(times) == count, "no run is a copy of another");
        evaluate_agreement(e, distance, "all the runs");
    }
    json_object_set_new(e->figures, "runs", each);
    json_decref(times);
    append_text(e->differences, "only the first %d steps were run", TIMED_STEPS);
    if (!e->recipe->data.mock && !card_input(e->card, "text") && !was_recorded(e))
        append_text(e->differences, "the training data is generated text");
}

static void evaluate_performance(ItemEvaluation *e) {
    const char *precision = item_for(text_in(e->evidence, "item"))->precision;
    json_t *tuned = tuned_settings(e->card, e->evidence);
    criterion(e,
              strcmp(PRECISIONS[e->recipe->precision], precision) == 0 && !json_array_size(tuned),
              "the runs use the card's recipe, untuned, in %s", precision);
    json_decref(tuned);
    evaluate_speed(e);
    note_changes(e, "precision train.steps");
    if ((int64_t)json_object_size(e->metrics) < card_setup(e->card, "repeats"))
        e->unverified_reason = "there are fewer independent runs than setup.repeats";
}

static void evaluate_tuning(ItemEvaluation *e) {
    json_object_set_new(e->figures, "settings",
                        recipe_changes(e->card->recipe_text, text_in(e->evidence, "recipe"),
                                       (ChangeRule){"train.steps", .counts_null = true}));
    evaluate_speed(e);
    if (e->card->version > 1)
        note_changes(e, "train.steps");
}

const Item ITEMS[ITEM_COUNT] = {
    {"round_trip", "Import and export", evaluate_round_trip},
    {"forward_match", "Forward match", evaluate_forward_match},
    {"inference", "Inference", evaluate_inference},
    {"pretrain", "Pre-training", evaluate_pretrain},
    {"resume", "Resume", evaluate_resume},
    {"sft", "Full fine-tuning", evaluate_sft},
    {"long_context", "Long-context fine-tuning", evaluate_long_context},
    {"lora", "LoRA fine-tuning", evaluate_lora},
    {"performance_bf16", "Performance in BF16", evaluate_performance, true, "bf16"},
    {"performance_mxfp8", "Performance in MXFP8", evaluate_performance, true, "mxfp8"},
};

static const Item TUNING_ITEM = {"tuning", "Tuning run", evaluate_tuning, true};

static bool is_tuning_name(const char *name) {
    const size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789-_.");
    return length && length <= 60 && !name[length];
}

const Item *item_for(const char *name) {
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        if (strcmp(item->name, name) == 0)
            return item;
    }
    return starts_with(name, TUNING) && is_tuning_name(name + strlen(TUNING)) ? &TUNING_ITEM : NULL;
}

const Item *item_find(const char *name, Error *error) {
    ClosestMatch nearest = {.typed = name};
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        if (strcasecmp(item->name, name) == 0)
            return item;
        closest_match_add(&nearest, item->name);
    }
    if (nearest.best)
        error_set(error, ERROR_INPUT, "there is no item '%s'; did you mean %s?", name,
                  nearest.best);
    else
        error_set(error, ERROR_INPUT, "there is no item '%s'; `moxie help verify` lists them",
                  name);
    return NULL;
}

char *tuning_name(const char *name, Error *error) {
    if (is_tuning_name(name))
        return string_format(TUNING "%s", name);
    error_set(error, ERROR_INPUT,
              "a tuning run's name must be at most 60 lower-case letters, digits, '-', '_' or '.', "
              "not '%s'",
              name);
    return NULL;
}
