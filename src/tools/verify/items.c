#include "tools/verify/items.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/nearest.h"
#include "tools/verify/checks.h"
#include "tools/verify/figures.h"
#include "tools/verify/portable.h"

void criterion(Evaluation *e, bool holds, const char *format, ...) {
    char wording[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(wording, sizeof wording, format, arguments);
    va_end(arguments);
    json_object_set_new(e->criteria, wording, json_boolean(holds));
}

bool was_given(const Evaluation *e, const char *role) {
    return json_object_get(json_object_get(e->card->setup, "inputs"), role);
}

bool was_recorded(const Evaluation *e) {
    return json_is_true(json_object_get(e->observed, "recorded"));
}

void note_substitute_weights(Evaluation *e) {
    if (!was_given(e, "weights"))
        append_text(e->differences, "the weights are those of %lld steps of pre-training",
                    (long long)card_setup(e->card, "steps"));
}

// Its files were on another machine, so only their names can be compared.
static void note_other_input(Evaluation *e, const char *role, const char *key, char *const *paths,
                             size_t count) {
    const json_t *names =
        json_object_get(json_object_get(json_object_get(e->card->setup, "inputs"), role), "names");
    bool same = json_array_size(names) == count;
    for (size_t i = 0; same && i < count; i++) {
        const char *name = json_string_value(json_array_get(names, i));
        // A folder that was given has only the name of its link.
        same = name && ((starts_with(name, "given-") && !strchr(name, '/')) ||
                        strcmp(last_component(name), last_component(paths[i])) == 0);
    }
    if (!same)
        append_text(e->differences, "its %s is %s, and not the card's", key,
                    count ? last_component(*paths) : "unset");
}

static void note_other_inputs(Evaluation *e) {
    const Recipe *r = e->recipe;
    note_other_input(e, "weights", "model.weights", &r->model_weights, r->model_weights != NULL);
    if (!r->data.mock)
        note_other_input(e, "text", "data.path", r->data.path.items, r->data.path.count);
    if (was_given(e, "tokenizer"))
        note_other_input(e, "tokenizer", "data.tokenizer", &r->data.tokenizer,
                         r->data.tokenizer != NULL);
}

void note_changes(Evaluation *e, const char *ignored) {
    if (was_recorded(e))
        note_other_inputs(e);
    json_t *changes =
        recipe_changes(e->card->recipe_text, text_in(e->evidence, "recipe"), (ChangeRule){ignored});
    if (json_object_get(e->evidence, "recipe"))
        json_array_extend(e->differences, changes);
    json_decref(changes);
}

void evaluate_stability(Evaluation *e, const RunFigures *run, int64_t steps) {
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

void evaluate_agreement(Evaluation *e, double distance, const char *subject) {
    const TrainSettings *train = &e->recipe->train;
    const bool is_exact = train->repeatable || train->device == DEVICE_CPU;
    put_figure(e->figures, "largest_difference", distance);
    criterion(e, distance <= (is_exact ? 0 : 0.01), "%s losses and gradient norms, %s", subject,
              is_exact ? "bit for bit" : "within 1%");
}

void evaluate_tensors(Evaluation *e, const char *subject) {
    const double in = number_in(e->observed, "tensors_in"),
                 out = number_in(e->observed, "tensors_out"),
                 same = number_in(e->observed, "tensors_unchanged");
    put_figure(e->figures, "tensors_in", in);
    put_figure(e->figures, "tensors_out", out);
    put_figure(e->figures, "tensors_unchanged", same);
    if (*text_in(e->observed, "first_changed"))
        put_text(e->figures, "first_changed", text_in(e->observed, "first_changed"));
    criterion(e, in > 0 && out == in && same == in,
              "%s the tensors that came in, in name, type, shape and every bit", subject);
}

// Rounding in FP32 gives about 1e-6. This leaves room for a near tie among keys or experts that
// falls the other way.
static const double FP32_ERROR = 1e-3;
static const double MIN_COSINE = 0.99;

void evaluate_round_trip(Evaluation *e) {
    note_substitute_weights(e);
    evaluate_tensors(e, "the export has");
}

void evaluate_forward_match(Evaluation *e) {
    const json_t *o = e->observed;
    const double ours = number_in(o, "sum_of_squares"),
                 theirs = number_in(o, "reference_sum_of_squares"),
                 cosine = number_in(o, "sum_of_products") / sqrt(ours * theirs),
                 error = sqrt(number_in(o, "sum_of_squared_errors") / theirs),
                 sequences = number_in(o, "sequences");
    put_text(e->figures, "reference", text_in(o, "reference"));
    put_text(e->figures, "precision", text_in(o, "precision"));
    put_figure(e->figures, "sequences", sequences);
    put_figure(e->figures, "positions", number_in(o, "positions"));
    put_figure(e->figures, "same_top_token", number_in(o, "same_top_token"));
    put_figure(e->figures, "cosine", cosine);
    put_figure(e->figures, "relative_error", error);
    criterion(e, number_in(o, "same_next_token") == sequences,
              "each sequence has the reference's next token");
    criterion(e, cosine >= MIN_COSINE, "the logits' cosine is at least %g", MIN_COSINE);
    if (strcmp(text_in(o, "precision"), "bf16") != 0)
        criterion(e, error <= FP32_ERROR, "their relative error is at most %g", FP32_ERROR);

    const ModelConfig *model = &e->recipe->model;
    if (!was_given(e, "weights"))
        append_text(e->differences, "the weights are the initial ones, from train.seed");
    if (model_has_indexer(model) && number_in(o, "seq_len") <= (double)model->index_topk)
        append_text(e->differences, "no sequence is longer than top-k, so no key is left out");
}

void evaluate_inference(Evaluation *e) {
    const json_t *ids = json_object_get(e->observed, "ids");
    const double agreeing = number_in(e->observed, "agreeing_tokens");
    put_figure(e->figures, "prompt_tokens", number_in(e->observed, "prompt_tokens"));
    json_put_integer(e->figures, "new_tokens", (int64_t)json_array_size(ids));
    put_text(e->figures, "text", text_in(e->observed, "text"));
    put_figure(e->figures, "agreeing_tokens", agreeing);
    criterion(e, json_array_size(ids) && json_equal(ids, json_object_get(e->observed, "ids_again")),
              "two processes decode the same tokens");
    criterion(e, agreeing == (double)json_array_size(ids),
              "a whole forward pass, with the same random draws, chooses each of them");
    note_substitute_weights(e);
    append_text(e->differences, "it decodes in FP32");
}

static const double MIN_LOSS_DECREASE = 1e-3;

static RunFigures figures_of(const Evaluation *e, const char *run) {
    return run_figures(json_object_get(e->metrics, run), e->recipe);
}

static void note_data(Evaluation *e, const char *role) {
    note_changes(e, FOR_LEARNING);
    if (!was_given(e, role) && !was_recorded(e))
        append_text(e->differences, "generated %s", role);
}

static void evaluate_learning(Evaluation *e, int64_t steps, const char *role) {
    const RunFigures run = figures_of(e, "run");
    const json_t *first = first_held_out(json_object_get(e->metrics, "run"));
    const double before = was_recorded(e) ? number_in(first, "val_loss")
                                          : number_in(e->observed, "held_out_loss_before");
    evaluate_stability(e, &run, steps);
    if (was_recorded(e))
        put_figure(e->figures, "first_held_out_step", number_in(first, "step"));
    if (steps < e->recipe->train.steps)
        append_text(e->differences, "only the first %lld steps", (long long)steps);
    put_figure(e->figures, "held_out_loss_before", before);
    put_figure(e->figures, "held_out_loss", run.held_out);
    criterion(e, !e->recipe->data.mock && run.held_out <= before * (1 - MIN_LOSS_DECREASE),
              "the held-out loss fell by at least %g%%", MIN_LOSS_DECREASE * 100);
    note_data(e, role);
}

void evaluate_pretrain(Evaluation *e) {
    evaluate_learning(e, card_setup(e->card, "steps"), "text");
}

void evaluate_resume(Evaluation *e) {
    const json_t *stopped = json_object_get(e->metrics, "stopped"),
                 *resumed = json_object_get(e->metrics, "resumed");
    const size_t stop = (size_t)steps_before_resume(e->card);
    const RunFigures run = figures_of(e, "resumed");
    evaluate_stability(e, &run, card_setup(e->card, "steps"));
    json_put_integer(e->figures, "stopped_after", (int64_t)json_array_size(stopped));

    // A run that began again would have the same losses too, but not the same times.
    bool continued = json_array_size(stopped) == stop;
    for (size_t i = 0; continued && i < stop; i++)
        continued = json_equal(json_array_get(stopped, i), json_array_get(resumed, i));
    criterion(e, continued, "a new process went on from step %zu, and repeated no step", stop);
    evaluate_agreement(e,
                       metrics_distance(resumed, json_object_get(e->metrics, "straight"), stop + 1),
                       "it has an uninterrupted run's");
    note_data(e, "text");
}

void evaluate_sft(Evaluation *e) {
    note_substitute_weights(e);
    evaluate_learning(e, fine_tuning_steps(e->card), "chats");
}

void evaluate_long_context(Evaluation *e) {
    const int64_t wanted = card_setup(e->card, "long_context");
    note_substitute_weights(e);
    json_put_integer(e->figures, "seq_len", e->recipe->train.seq_len);
    criterion(e, e->recipe->train.seq_len == wanted && !e->recipe->data.isolate_documents,
              "its sequences have %lld tokens", (long long)wanted);
    evaluate_learning(e, long_context_steps(e->card), "text");
}

void evaluate_lora(Evaluation *e) {
    const double base = number_in(e->observed, "lm_loss_before");
    note_substitute_weights(e);
    json_put_integer(e->figures, "rank", e->recipe->lora.rank);
    evaluate_learning(e, fine_tuning_steps(e->card), "chats");
    criterion(e, e->recipe->lora.rank && fabs(figures_of(e, "run").first_lm - base) <= 0.01 * base,
              "with new adapters, step 1 has the base model's loss within 1%%");
    evaluate_tensors(e, "without the adapters, the export has");
}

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

const Item ITEMS[ITEM_COUNT] = {
    {"round_trip", "Import and export", check_round_trip, evaluate_round_trip},
    {"forward_match", "Forward match", check_forward_match, evaluate_forward_match},
    {"inference", "Inference", check_inference, evaluate_inference},
    {"pretrain", "Pre-training", check_pretrain, evaluate_pretrain},
    {"resume", "Resume", check_resume, evaluate_resume},
    {"sft", "Full fine-tuning", check_sft, evaluate_sft},
    {"long_context", "Long-context fine-tuning", check_long_context, evaluate_long_context},
    {"lora", "LoRA fine-tuning", check_lora, evaluate_lora},
    {"performance_bf16", "Performance in BF16", check_bf16, evaluate_bf16, true},
    {"performance_mxfp8", "Performance in MXFP8", check_mxfp8, evaluate_mxfp8, true},
};

const Item TUNING_ITEM = {"tuning", "Tuning run", check_tuning, evaluate_tuning, true};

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
    Nearest nearest = {.typed = name};
    for (const Item *item = ITEMS; item < ITEMS + ITEM_COUNT; item++) {
        if (strcasecmp(item->name, name) == 0)
            return item;
        nearest_offer(&nearest, item->name);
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
              "a tuning run's name has up to 60 lower-case letters, digits and -_., unlike '%s'",
              name);
    return NULL;
}
