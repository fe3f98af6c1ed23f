// The judges of the items that learn. A loss must fall on held-out data: it is the same data before
// and after, so no batch's luck comes into it.
#include <math.h>

#include "tools/verify/results.h"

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
