#include "tools/verify/record.h"

#include <stdlib.h>
#include <string.h>

#include "run/train/rank_report.h"
#include "tools/verify/changes.h"
#include "tools/verify/results.h"
#include "tools/verify/runs.h"

static bool refuse_changes(json_t *changes, const char *subject, const char *advice, Error *error) {
    char *list = value_text(changes);
    const bool ok =
        !json_array_size(changes) || fail_input(error, "%s: %.1200s; %s", subject, list, advice);
    free(list);
    json_decref(changes);
    return ok;
}

static bool check_repeat(const json_t *first, const json_t *evidence, Error *error) {
    const bool same_origin =
        json_equal(json_object_get(first, "hardware"), json_object_get(evidence, "hardware")) &&
        json_equal(json_object_get(first, "commit"), json_object_get(evidence, "commit"));
    return refuse_changes(recipe_changes(text_in(first, "recipe"), text_in(evidence, "recipe"),
                                         (ChangeRule){.counts_open = true}),
                          "it is no repeat of the first run", "record it apart", error) &&
           (same_origin ||
            fail_input(error,
                       "it ran on other hardware, or at another commit, than the first run"));
}

// A run's recipe and ranks.json are those of its latest job.
static bool check_one_job(const char *folder, Error *error) {
    json_t *rank_report = rank_report_read(folder, error);
    const double first = number_in(rank_report, "first_step");
    json_decref(rank_report);
    return first == 1 || fail_input(error, "it was resumed, so its first steps may have had other "
                                           "settings or hardware; time a run that goes unbroken");
}

static bool add_timed_run(json_t *evidence, const char *folder, Error *error) {
    json_t *first = json_copy(evidence), *metrics = json_object_get(evidence, "metrics"), *lines;
    const size_t count = json_object_size(metrics);
    char *name = string_format("run-%zu", count + 1);
    bool ok = evidence_add_run(evidence, name, folder, TIMED_STEPS, NULL, error) &&
              check_one_job(folder, error) && (!count || check_repeat(first, evidence, error));
    const json_t *own = json_object_get(metrics, name);
    if (ok && json_array_size(own) < TIMED_STEPS)
        ok = fail_input(error, "it has %zu steps, and %d are needed", json_array_size(own),
                        TIMED_STEPS);
    const char *other;
    json_object_foreach (metrics, other, lines) {
        if (ok && lines != own && json_equal(lines, own))
            ok = fail_input(error, "it is given twice, or is a copy of another");
    }
    free(name);
    json_decref(first);
    return ok || fail_within(error, "cannot record %s", folder);
}

static bool check_untuned(const Card *card, const json_t *evidence, Error *error) {
    const bool is_bf16 = strstr(text_in(evidence, "item"), "bf16");
    json_t *changes =
        performance_changes(card, evidence, is_bf16 ? PRECISION_BF16 : PRECISION_MXFP8);
    return refuse_changes(changes, "these runs are not of the card's recipe",
                          "record them with --as-tuning", error);
}

static bool add_timed_runs(json_t *evidence, const Card *card, const StringList *folders,
                           Error *error) {
    for (size_t i = 0; i < folders->count; i++) {
        if (!add_timed_run(evidence, folders->items[i], error))
            return false;
    }
    return starts_with(text_in(evidence, "item"), TUNING) || check_untuned(card, evidence, error);
}

static bool add_pretraining(json_t *evidence, const Card *card, const StringList *folders,
                            Error *error) {
    const int64_t steps = card_setup(card, "steps");
    if (folders->count > 1)
        return fail_input(error, "pretrain takes one run");
    if (!evidence_add_run(evidence, "run", folders->items[0], steps, NULL, error))
        return false;
    const json_t *lines = json_object_get(json_object_get(evidence, "metrics"), "run"),
                 *last = json_array_get(lines, (size_t)steps - 1);
    if (!json_object_get(last, "val_loss") || first_held_out(lines) == last)
        return fail_input(error,
                          "%s needs a held-out loss at step %lld, the card's --steps, and at an "
                          "earlier one; see eval.every",
                          folders->items[0], (long long)steps);
    return refuse_changes(tuned_settings(card, evidence, FOR_LEARNING),
                          "this run is not of the card's recipe", "make a card of its own", error);
}

// The command is the one that runs its recipe again: a run does not keep the one that began it.
bool verify_record(Card *card, const char *name, const StringList *folders, Error *error) {
    const bool is_timed = item_for(name)->is_timed;
    json_t *evidence = evidence_create(name, card->recipe_text);
    json_object_set_new(json_object_get(evidence, "observed"), "recorded", json_true());
    bool ok = (is_timed ? add_timed_runs : add_pretraining)(evidence, card, folders, error);
    append_text(json_object_get(evidence, "commands"),
                "moxie launch evidence/%s/recipe.yaml --devices %.0f train.stop_after=%lld "
                "# recorded from a run made elsewhere",
                name, number_in(json_object_get(evidence, "hardware"), "devices"),
                (long long)(is_timed ? TIMED_STEPS : card_setup(card, "steps")));
    ok = ok && card_put(card, evidence, error);
    json_decref(evidence);
    return ok;
}
