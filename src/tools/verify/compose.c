#include "tools/verify/compose.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "config/differences.h"
#include "tools/plan/plan.h"
#include "tools/verify/figures.h"
#include "tools/verify/portable.h"

static json_t *caveats_of(const Recipe *recipe) {
    StringList caveats = recipe_caveats(recipe);
    json_t *list = json_from_strings(&caveats);
    string_list_free(&caveats);
    return list;
}

static bool check_runs(const json_t *evidence, const Recipe *recipe, Error *error) {
    const double devices = json_object_get(evidence, "error")
                               ? 0
                               : number_in(json_object_get(evidence, "hardware"), "devices");
    const char *name;
    json_t *lines;
    json_object_foreach (json_object_get(evidence, "metrics"), name, lines) {
        if (!json_object_get(evidence, "recipe"))
            return fail_input(error, "there are metrics, but no recipe.yaml");
        if (!metrics_check(lines, recipe, devices, error))
            return fail_with_context(error, "%s.jsonl", name);
    }
    return true;
}

static const char *first_unmet(const json_t *criteria) {
    const char *description;
    json_t *is_met;
    json_object_foreach ((json_t *)criteria, description, is_met) {
        if (!json_is_true(is_met))
            return description;
    }
    return NULL;
}

static void put_status(json_t *entry, const ItemEvaluation *e) {
    const char *unmet = first_unmet(e->criteria);
    const bool crashed = json_object_get(e->evidence, "error");
    char *reason = crashed ? string_copy(text_in(e->evidence, "error"))
                   : unmet ? string_format("a criterion is not met: %s", unmet)
                           : string_copy(e->unverified_reason ? e->unverified_reason : "");
    put_text(entry, "status",
             crashed || unmet       ? "failed"
             : e->unverified_reason ? "unverified"
                                    : "verified");
    if (*reason)
        put_text(entry, "reason", reason);
    free(reason);
}

static void put_provenance(json_t *entry, const Card *card, const json_t *evidence) {
    static const char *const KEYS[] = {"commit", "hardware", "date", "commands"};
    const char *recipe = text_in(evidence, "recipe");
    char *place = string_format("evidence/%s", text_in(evidence, "item"));
    put_text(entry, "recipe_sha256", text_digest(*recipe ? recipe : card->recipe_text).text);
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        json_object_set(entry, KEYS[i], json_object_get(evidence, KEYS[i]));
    put_text(entry, "evidence", place);
    free(place);
}

static json_t *evaluate(const Card *card, const Item *item, const json_t *evidence,
                        const Recipe *recipe) {
    ItemEvaluation e = {.card = card,
                        .evidence = evidence,
                        .observed = json_object_get(evidence, "observed"),
                        .metrics = json_object_get(evidence, "metrics"),
                        .recipe = recipe,
                        .criteria = json_object(),
                        .figures = json_object(),
                        .differences = json_array()};
    if (!json_object_get(evidence, "error") || json_object_size(e.metrics))
        item->evaluate(&e);
    const char *intended = card->recipe.cluster.hardware;
    if (intended && strcasecmp(intended, "local") != 0 &&
        !strcasestr(text_in(json_object_get(evidence, "hardware"), "processor"), intended))
        append_text(e.differences, "the recipe is meant for other hardware: %s", intended);

    // data.mock and train.force_balance are not caveats for an item that does no training.
    Recipe used = *recipe;
    if (!json_object_size(e.metrics))
        used.data.mock = used.train.force_balance = false;
    json_t *entry = json_object(), *differences = caveats_of(&used);
    json_array_extend(differences, e.differences);
    json_decref(e.differences);
    put_status(entry, &e);
    json_object_set_new(entry, "criteria", e.criteria);
    json_object_set_new(entry, "figures", e.figures);
    put_provenance(entry, card, evidence);
    json_object_set_new(entry, "differences", differences);
    return entry;
}

json_t *item_compose(const Card *card, const char *name, const json_t *evidence, Error *error) {
    if (!evidence)
        return json_pack("{s:s, s:s}", "status", "unverified", "reason",
                         "the item has not been run");
    const char *text = text_in(evidence, "recipe");
    Recipe own = {0};
    const Recipe *recipe = *text ? &own : &card->recipe;
    const bool ok =
        (strcmp(text_in(evidence, "card_recipe_sha256"), text_digest(card->recipe_text).text) ==
             0 ||
         fail_input(error, "it was recorded for a recipe.yaml that differs from the card's")) &&
        (!*text || stored_recipe_parse(&own, text, name, error)) &&
        check_runs(evidence, recipe, error);
    json_t *entry = NULL;
    if (!ok) {
        error_prefix(error, "the evidence of %s", name);
    } else if (json_object_get(evidence, "not_run")) {
        entry =
            json_pack("{s:s, s:s}", "status", "unverified", "reason", text_in(evidence, "not_run"));
        put_provenance(entry, card, evidence);
    } else {
        entry = evaluate(card, item_for(name), evidence, recipe);
    }
    recipe_free(&own);
    return entry;
}

static json_t *describe_model(const Card *card) {
    const Recipe *recipe = &card->recipe;
    char *type = setting_describe(setting_find(SETTINGS, "model.model_type"), recipe);
    json_t *model =
        json_pack("{s:s, s:I, s:I, s:f, s:s, s:o}", "model_type", type, "parameters",
                  (json_int_t)count_parameters(recipe).parameters, "layers",
                  (json_int_t)recipe->model.num_hidden_layers, "latent_norm_eps",
                  recipe->model.latent_norm_eps, "recipe_sha256",
                  text_digest(card->recipe_text).text, "differences", caveats_of(recipe));
    if (!model_has_mla(&recipe->model))
        json_object_del(model, "latent_norm_eps");
    free(type);
    return model;
}

static json_t *gather_claims(const Card *card, const json_t *model, const json_t *items) {
    json_t *convergence = json_object_get(json_object_get(card->stated, "claims"), "convergence");
    json_t *claims =
        json_pack("{s:O?, s:b, s:[], s:[], s:[]}", "convergence", convergence, "train_equivalent",
                  !json_array_size(json_object_get(model, "differences")), "verified", "failed",
                  "unverified");
    const char *name;
    json_t *entry;
    json_object_foreach ((json_t *)items, name, entry)
        append_text(json_object_get(claims, text_in(entry, "status")), "%s", name);
    return claims;
}

json_t *card_compose(const Card *card, Error *error) {
    json_t *items = json_object(), *tuning = json_object(), *model = describe_model(card);
    bool ok = true;
    for (const Item *item = ITEMS; ok && item < ITEMS + ITEM_COUNT; item++)
        ok = json_object_set_new(items, item->name,
                                 item_compose(card, item->name,
                                              json_object_get(card->evidence, item->name),
                                              error)) == 0;
    const char *name;
    json_t *evidence;
    json_object_foreach (card->evidence, name, evidence) {
        if (ok && starts_with(name, TUNING))
            ok = json_object_set_new(tuning, name + strlen(TUNING),
                                     item_compose(card, name, evidence, error)) == 0;
    }
    json_t *composed = json_pack(
        "{s:s, s:i, s:O?, s:O?, s:o, s:o, s:O, s:o, s:o}", "format", CARD_FORMAT, "version",
        card->version, "title", json_object_get(card->stated, "title"), "summary",
        json_object_get(card->stated, "summary"), "claims", gather_claims(card, model, items),
        "model", model, "setup", card->setup, "items", items, "tuning", tuning);
    if (!ok)
        json_decref(composed);
    return ok ? composed : NULL;
}

// Returns why the card may not claim convergence, or NULL if it may. The caller frees the text.
static char *convergence_obstacle(const json_t *card) {
    const json_t *pretrain = json_object_get(json_object_get(card, "items"), "pretrain");
    const char *of_model = json_string_value(
        json_array_get(json_object_get(json_object_get(card, "model"), "differences"), 0));
    const char *of_run =
        json_string_value(json_array_get(json_object_get(pretrain, "differences"), 0));
    if (of_model)
        return string_format("this is a proxy (%s)", of_model);
    if (!has_status(pretrain, "verified"))
        return string_copy("pretrain is not verified");
    return of_run ? string_format("pretrain is a proxy for the recipe's run (%s)", of_run) : NULL;
}

// Returns whether the text mentions convergence or time to train. A claim cannot be reliably told
// from a denial, so both count. Only letters are compared, so that a hyphen or a line break cannot
// hide a mention.
bool mentions_convergence(const char *text) {
    static const char *const PHRASES[] = {"converg",        "trainequivalen", "trainingequivalen",
                                          "timetoaccuracy", "timetoquality",  "timetotrain"};
    char *letters = allocate(strlen(text) + 1, 1), *end = letters;
    for (; *text; text++) {
        if (isalpha((unsigned char)*text))
            *end++ = (char)tolower((unsigned char)*text);
    }
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(PHRASES); i++)
        found |= strstr(letters, PHRASES[i]) != NULL;
    free(letters);
    return found;
}

static bool check_author_text(const json_t *card, const char *key, const char *why_not,
                              Error *error) {
    const char *text = json_get_string(card, key);
    if (!text)
        return fail_input(error, "%s must be text, in quotes if necessary", key);
    if (has_absolute_path(text))
        return fail_input(error, "the %s has an absolute path, which a card may not contain", key);
    return !why_not || !mentions_convergence(text) ||
           fail_input(
               error,
               "the %s mentions convergence, but %s; only claims.convergence may claim or deny it",
               key, why_not);
}

bool claims_check(const json_t *card, Error *error) {
    const json_t *convergence = json_object_get(json_object_get(card, "claims"), "convergence");
    char *why_not = convergence_obstacle(card);
    const bool ok = (json_is_boolean(convergence) ||
                     fail_input(error, "claims.convergence must be true or false")) &&
                    (!why_not || json_is_false(convergence) ||
                     fail_input(error, "it claims convergence, but %s", why_not)) &&
                    check_author_text(card, "title", why_not, error) &&
                    check_author_text(card, "summary", why_not, error);
    free(why_not);
    return ok;
}
