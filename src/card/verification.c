#include "card/verification.h"

#include <stdlib.h>
#include <string.h>

#include "card/changes.h"
#include "card/figures.h"
#include "card/portable.h"
#include "card/runs.h"
#include "card/verdicts.h"

static void put_message(json_t *evidence, const char *key, const Error *error) {
    char *message = portable_message(error->message);
    put_text(evidence, key, *message ? message : "no reason was given");
    free(message);
}

// Where no run has said where it ran.
static void complete_hardware(json_t *evidence, const Card *card) {
    if (json_object_size(json_object_get(evidence, "hardware")))
        return;
    json_t *hardware = hardware_here(&card->recipe.train, &(Error){0});
    json_object_set_new(evidence, "hardware",
                        hardware ? hardware : json_pack("{s:s}", "processor", "unknown"));
}

// What could not run here says nothing against what has run elsewhere.
static bool record_not_run(Card *card, json_t *evidence, const Error *reason, Error *error) {
    const json_t *earlier = json_object_get(card->evidence, text_in(evidence, "item"));
    if (earlier && !json_object_get(earlier, "not_run"))
        return true;
    json_object_del(evidence, "recipe");
    json_object_clear(json_object_get(evidence, "metrics"));
    json_object_clear(json_object_get(evidence, "observed"));
    put_message(evidence, "not_run", reason);
    return card_put(card, evidence, error);
}

static TrialResult keep_outcome(Card *card, Bench *bench, bool ended, Error *error) {
    json_t *evidence = bench->evidence;
    if (!ended && bench->setback == SETBACK_STOPPED)
        return TRIAL_ABORTED;
    complete_hardware(evidence, card);
    if (ended || (bench->setback == SETBACK_FAILED &&
                  json_array_size(json_object_get(evidence, "commands")))) {
        if (!ended)
            put_message(evidence, "error", error);
        return card_put(card, evidence, error) ? TRIAL_RECORDED : TRIAL_ABORTED;
    }
    const Error reason = *error;
    if (!record_not_run(card, evidence, &reason, error))
        return TRIAL_ABORTED;
    return bench->setback == SETBACK_UNFIT || bench->setback == SETBACK_LACKS_INPUT ? TRIAL_NOT_RUN
                                                                                    : TRIAL_REFUSED;
}

TrialResult verify_item(Card *card, Bench *bench, const char *name, Error *error) {
    bench->evidence = evidence_create(name, card->recipe_text);
    bench->setback = SETBACK_FAILED;
    const bool ended = bench_needs(bench, IN_WEIGHTS, error) &&
                       bench_needs(bench, IN_TOKENIZER, error) &&
                       item_for(name)->trial(bench, error);
    const TrialResult result = keep_outcome(card, bench, ended, error);
    char *prefix = string_format("%s-", name);
    bench_tidy(bench, prefix);
    free(prefix);
    json_decref(bench->evidence);
    bench->evidence = NULL;
    return result;
}

static bool refuse_changes(json_t *changes, const char *subject, const char *advice, Error *error) {
    char *list = value_text(changes);
    const bool ok =
        !json_array_size(changes) || fail_input(error, "%s: %.1200s; %s", subject, list, advice);
    free(list);
    json_decref(changes);
    return ok;
}

static bool check_repeat(const json_t *first, const json_t *evidence, Error *error) {
    const bool same_place =
        json_equal(json_object_get(first, "hardware"), json_object_get(evidence, "hardware")) &&
        json_equal(json_object_get(first, "commit"), json_object_get(evidence, "commit"));
    return refuse_changes(recipe_changes(text_in(first, "recipe"), text_in(evidence, "recipe"),
                                         (ChangeRule){.counts_open = true}),
                          "it is no repeat of the first run", "record it apart", error) &&
           (same_place ||
            fail_input(error,
                       "it ran on other hardware, or at another commit, than the first run"));
}

static bool add_recorded_run(json_t *evidence, const char *folder, Error *error) {
    json_t *first = json_copy(evidence), *metrics = json_object_get(evidence, "metrics"), *lines;
    const size_t count = json_object_size(metrics);
    char *name = string_format("run-%zu", count + 1);
    bool ok = evidence_add_run(evidence, name, folder, TIMED_STEPS, NULL, error) &&
              (!count || check_repeat(first, evidence, error));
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

static bool check_canonical(const Card *card, const json_t *evidence, Error *error) {
    const char *name = text_in(evidence, "item"), *precision = strchr(name, '_') + 1;
    char *wanted = string_format("precision: %s", precision);
    json_t *changes = recipe_changes(wanted, text_in(evidence, "recipe"), (ChangeRule){"env."}),
           *tuned = tuned_settings(card, evidence);
    json_array_extend(changes, tuned);
    json_decref(tuned);
    free(wanted);
    return refuse_changes(changes, "these runs are not of the card's recipe",
                          "record them with --as-tuning", error);
}

// The command is the one that runs its recipe again: a run does not keep the one that began it.
bool verify_record(Card *card, const char *name, const StringList *folders, Error *error) {
    json_t *evidence = evidence_create(name, card->recipe_text);
    bool ok = true;
    for (size_t i = 0; ok && i < folders->count; i++)
        ok = add_recorded_run(evidence, folders->items[i], error);
    append_text(json_object_get(evidence, "commands"),
                "moxie launch evidence/%s/recipe.yaml --devices %.0f train.stop_after=%d "
                "# recorded from runs made elsewhere",
                name, number_in(json_object_get(evidence, "hardware"), "devices"), TIMED_STEPS);
    ok = ok && (starts_with(name, TUNING) || check_canonical(card, evidence, error)) &&
         card_put(card, evidence, error);
    json_decref(evidence);
    return ok;
}

static bool check_loads(const Card *card, const StringList *settings, const Notes *notes,
                        Error *error) {
    char *path = string_format("%s/recipe.yaml", card->folder);
    Recipe recipe;
    const bool ok =
        draft_load(&(Draft){path, *settings}, &recipe, NULL, error) &&
        (!recipe_pins(&recipe, "train.steps") || recipe.train.steps > TIMED_STEPS ||
         fail_input(error, "a tuning run needs train.steps to be above %d", TIMED_STEPS));
    for (const Setting *s = SETTINGS; ok && s->key; s++) {
        if (recipe_pins(&recipe, s->key) && recipe_unmet_need(&recipe, s))
            note(notes, "%s has no effect without %s", s->key, recipe_unmet_need(&recipe, s));
    }
    recipe_free(&recipe);
    free(path);
    return ok;
}

bool tuning_check(const Card *card, const StringList *settings, const Notes *notes, Error *error) {
    for (size_t i = 0; i < settings->count; i++) {
        const char *text = settings->items[i];
        char *key = string_format("%.*s", (int)strcspn(text, "="), text);
        const Setting *s = setting_find(SETTINGS, key);
        const bool is_fixed = s && (s->kind == SETTING_PATH || s->kind == SETTING_PATHS ||
                                    strcmp(s->key, "model.config") == 0 ||
                                    (s->flags & INPUT_ONLY && !starts_with(s->key, "model.")));
        free(key);
        if (is_fixed)
            return fail_input(error, "a tuning run cannot set %s", s->key);
        if (!is_one_line(text) || has_absolute_path(text))
            return fail_input(error,
                              "a card cannot hold %s: a setting must be one line of UTF-8, "
                              "with no absolute path",
                              text);
    }
    return (settings->count || fail_input(error, "a tuning run needs a key=value to try")) &&
           check_loads(card, settings, notes, error);
}
