#include "tools/verify/results.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "tools/verify/changes.h"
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
