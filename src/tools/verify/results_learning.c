// The judges of the items that learn. A loss must fall on held-out data: it is the same data before
// and after, so no batch's luck comes into it.
#include <math.h>

#include "tools/verify/results.h"

static const double MIN_FALL = 1e-3;

static RunFigures figures_of(const Judgement *v, const char *run) {
    return run_figures(json_object_get(v->metrics, run), v->recipe);
}

static void note_data(Judgement *v, const char *role) {
    note_changes(v, FOR_LEARNING);
    if (!was_given(v, role) && !was_recorded(v))
        append_text(v->differences, "generated %s", role);
}

static void judge_learning(Judgement *v, int64_t steps, const char *role) {
    const RunFigures run = figures_of(v, "run");
    const json_t *first = first_held_out(json_object_get(v->metrics, "run"));
    const double before = was_recorded(v) ? number_in(first, "val_loss")
                                          : number_in(v->observed, "held_out_loss_before");
    judge_health(v, &run, steps);
    if (was_recorded(v))
        put_figure(v->figures, "first_held_out_step", number_in(first, "step"));
    if (steps < v->recipe->train.steps)
        append_text(v->differences, "only the first %lld steps", (long long)steps);
    put_figure(v->figures, "held_out_loss_before", before);
    put_figure(v->figures, "held_out_loss", run.held_out);
    criterion(v, !v->recipe->data.mock && run.held_out <= before * (1 - MIN_FALL),
              "the held-out loss fell by at least %g%%", MIN_FALL * 100);
    note_data(v, role);
}

void judge_pretrain(Judgement *v) {
    judge_learning(v, card_setup(v->card, "steps"), "text");
}

void judge_resume(Judgement *v) {
    const json_t *stopped = json_object_get(v->metrics, "stopped"),
                 *resumed = json_object_get(v->metrics, "resumed");
    const size_t stop = (size_t)steps_to_stop(v->card);
    const RunFigures run = figures_of(v, "resumed");
    judge_health(v, &run, card_setup(v->card, "steps"));
    json_put_integer(v->figures, "stopped_after", (int64_t)json_array_size(stopped));

    // A run that began again would have the same losses too, but not the same times.
    bool went_on = json_array_size(stopped) == stop;
    for (size_t i = 0; went_on && i < stop; i++)
        went_on = json_equal(json_array_get(stopped, i), json_array_get(resumed, i));
    criterion(v, went_on, "a new process went on from step %zu, and repeated no step", stop);
    judge_agreement(v, lines_distance(resumed, json_object_get(v->metrics, "straight"), stop + 1),
                    "it has an uninterrupted run's");
    note_data(v, "text");
}

void judge_sft(Judgement *v) {
    note_stand_in_weights(v);
    judge_learning(v, steps_of_tuning(v->card), "chats");
}

void judge_long_context(Judgement *v) {
    const int64_t wanted = card_setup(v->card, "long_context");
    note_stand_in_weights(v);
    json_put_integer(v->figures, "seq_len", v->recipe->train.seq_len);
    criterion(v, v->recipe->train.seq_len == wanted && !v->recipe->data.isolate_documents,
              "its sequences have %lld tokens", (long long)wanted);
    judge_learning(v, steps_of_long_context(v->card), "text");
}

void judge_lora(Judgement *v) {
    const double base = number_in(v->observed, "lm_loss_before");
    note_stand_in_weights(v);
    json_put_integer(v->figures, "rank", v->recipe->lora.rank);
    judge_learning(v, steps_of_tuning(v->card), "chats");
    criterion(v, v->recipe->lora.rank && fabs(figures_of(v, "run").first_lm - base) <= 0.01 * base,
              "with new adapters, step 1 has the base model's loss within 1%%");
    judge_tensors(v, "without the adapters, the export has");
}
