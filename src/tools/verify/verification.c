#include "tools/verify/verification.h"

#include <stdlib.h>
#include <string.h>

#include "tools/verify/checks.h"
#include "tools/verify/figures.h"
#include "tools/verify/portable.h"
#include "tools/verify/record.h"

static void put_message(json_t *evidence, const char *key, const Error *error) {
    char *message = portable_message(error->message);
    put_text(evidence, key, *message ? message : "no reason was given");
    free(message);
}

// A check that cannot run here does not replace evidence from a machine where it did run.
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

static TrialResult record_outcome(Card *card, WorkFolder *work, bool ended, Error *error) {
    json_t *evidence = work->evidence;
    if (!ended && work->failure == FAILURE_STOPPED)
        return TRIAL_ABORTED;
    if (!json_object_size(json_object_get(evidence, "hardware"))) // No run has recorded it.
        json_object_set_new(evidence, "hardware", hardware_here(&card->recipe.train));
    if (ended ||
        (work->failure == FAILURE_RUN && json_array_size(json_object_get(evidence, "commands")))) {
        if (!ended)
            put_message(evidence, "error", error);
        return card_put(card, evidence, error) ? TRIAL_RECORDED : TRIAL_ABORTED;
    }
    const Error reason = *error;
    if (!record_not_run(card, evidence, &reason, error))
        return TRIAL_ABORTED;
    return work->failure == FAILURE_UNSUPPORTED || work->failure == FAILURE_MISSING_INPUT
               ? TRIAL_NOT_RUN
               : TRIAL_REFUSED;
}

static bool run_check(WorkFolder *work, const Item *item, Error *error) {
    // These are in the order of ITEMS, where the timed items come last.
    static bool (*const CHECKS[])(WorkFolder *, Error *) = {
        check_round_trip, check_forward_match, check_inference,    check_pretrain,
        check_resume,     check_sft,           check_long_context, check_lora};
    return item->is_timed ? check_speed(work, item->precision, error)
                          : CHECKS[item - ITEMS](work, error);
}

TrialResult verify_item(Card *card, WorkFolder *work, const char *name, Error *error) {
    work->evidence = evidence_create(name, card->recipe_text);
    work->failure = FAILURE_RUN;
    const bool ended = work_require_input(work, IN_WEIGHTS, error) &&
                       work_require_input(work, IN_TOKENIZER, error) &&
                       run_check(work, item_for(name), error);
    const TrialResult result = record_outcome(card, work, ended, error);
    work_remove_files(work, name);
    json_decref(work->evidence);
    work->evidence = NULL;
    return result;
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
