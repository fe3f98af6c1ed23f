// The parts of `moxie verify` that run commands.
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/json.h"
#include "cli/verify.h"
#include "config/variables.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "tools/verify/changes.h"
#include "tools/verify/compare.h"
#include "tools/verify/logits.h"
#include "tools/verify/portable.h"
#include "tools/verify/verification.h"

// The parts that start from a card take the first three.
enum {
    CHATS,
    REFERENCE,
    WORK,
    OUT,
    ONLY,
    STEPS,
    LONG_CONTEXT,
    REPEATS,
    TITLE,
    SUMMARY,
    OPTION_COUNT
};

typedef struct {
    Console *console;
    Option options[OPTION_COUNT];
    Card card;
    CardInputs inputs;
    StringList names;  // of what to run, in order
    bool are_named;    // by the user, so that one which does not run is a failure to do as asked
    StringList tuning; // a tuning run's settings
    Error error;
} Work;

static Work work_begin(Console *console) {
    return (Work){console,
                  {{"--chats", OPTION_VALUE},
                   {"--reference", OPTION_VALUE},
                   {"--work", OPTION_VALUE},
                   {"--out", OPTION_VALUE},
                   {"--only", OPTION_VALUE},
                   {"--steps", OPTION_VALUE},
                   {"--long-context", OPTION_VALUE},
                   {"--repeats", OPTION_VALUE},
                   {"--title", OPTION_VALUE},
                   {"--summary", OPTION_VALUE}}};
}

// It takes over `earlier`, the entry that the item had, which may be NULL.
static int report_trial(Work *w, const char *name, json_t *earlier) {
    const json_t *entry = json_object_get(json_object_get(w->card.stated, "items"), name);
    char *contradiction = entry_contradiction(earlier, entry);
    const bool failed = verify_print_item(w->console, &w->card, name) || contradiction;
    if (contradiction)
        console_line(w->console, "%-17s  %-10s  %s", name, "DIFFERS", contradiction);
    if (strstr(text_in(entry, "reason"), "held-out loss"))
        note(&w->console->notes, "at a low optimizer.lr, a card needs more --steps to show that");
    free(contradiction);
    json_decref(earlier);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

// The worse status wins: 2, then 1.
static int run_one(Work *w, WorkFolder *bench, const char *name, bool *goes_on) {
    const json_t *evidence = json_object_get(w->card.evidence, name);
    const bool had_run = evidence && !json_object_get(evidence, "not_run"),
               was_recorded = json_object_get(json_object_get(evidence, "observed"), "recorded");
    if (was_recorded && !w->are_named) {
        console_line(w->console, "%-17s  %-10s  it ran elsewhere; name it to replace that", name,
                     "kept");
        return EXIT_SUCCESS;
    }
    char *status_line = string_format("%-17s  running", name);
    if (w->console->is_terminal)
        console_status(w->console, status_line);
    free(status_line);
    json_t *earlier =
        was_recorded ? NULL
                     : json_incref(json_object_get(json_object_get(w->card.stated, "items"), name));
    const TrialResult result = verify_item(&w->card, bench, name, &w->error);
    *goes_on = result != TRIAL_ABORTED;
    if (result == TRIAL_RECORDED)
        return report_trial(w, name, earlier);
    json_decref(earlier);
    if (result == TRIAL_ABORTED)
        return signals_caught(&bench->signals) ? 0 : console_fail(w->console, &w->error);
    console_line(w->console, "%-17s  %-10s  %s", name, had_run ? "kept" : "unverified",
                 w->error.message);
    return result == TRIAL_REFUSED || (had_run && w->are_named) ? EXIT_BAD_INPUT : EXIT_SUCCESS;
}

static int run_all(Work *w, WorkFolder *bench) {
    int status = EXIT_SUCCESS;
    bool goes_on = true;
    bench->tuning = &w->tuning;
    for (size_t i = 0; goes_on && i < w->names.count; i++)
        status = (int)max_i64(status, run_one(w, bench, w->names.items[i], &goes_on));
    const int stop = signals_caught(&bench->signals);
    console_line(w->console, "%sthe card is %s/card.md",
                 stop ? "stopped; with the items that had ended, " : "", w->card.folder);
    return stop ? 128 + stop : status;
}

// `save` is the first change to the card, once all else is well.
static int work_end(Work *w, bool ok, bool (*save)(Card *, Error *)) {
    WorkFolder bench = {0};
    ok = ok &&
         (launched_ranks() <= 1 ||
          fail_input(&w->error, "verify starts its own ranks; run it without mpirun or srun")) &&
         bench_open(&bench, &w->card, &w->inputs, w->options[WORK].value, &w->error) &&
         (!save || save(&w->card, &w->error));
    const int status = !ok ? console_fail(w->console, &w->error) : save ? run_all(w, &bench) : 0;
    bench_close(&bench);
    string_list_free(&w->tuning);
    string_list_free(&w->names);
    card_inputs_free(&w->inputs);
    card_close(&w->card);
    return status;
}

// In the card's order, each once. With none named it takes all.
static bool choose_items(Work *w, char *const *typed, size_t count) {
    bool chosen[ITEM_COUNT] = {0};
    for (size_t i = 0; i < count; i++) {
        char *copy = string_copy(typed[i]), *rest = copy;
        bool ok = true;
        for (const char *name; ok && (name = strsep(&rest, ", "));) {
            if (!*name || strcasecmp(name, "none") == 0)
                continue;
            const Item *item = item_find(name, &w->error);
            ok = item;
            if (item)
                chosen[item - ITEMS] = true;
        }
        free(copy);
        if (!ok)
            return false;
    }
    w->are_named = count;
    for (size_t i = 0; i < ITEM_COUNT; i++) {
        if (chosen[i] || !count)
            string_list_take(&w->names, string_copy(ITEMS[i].name));
    }
    return true;
}

static bool find_inputs(Work *w, const Recipe *recipe, int64_t vocab_size) {
    const char *given = w->options[REFERENCE].value;
    char *reference = given ? path_absolute(given) : NULL;
    bool is_exact;
    const bool ok =
        card_inputs_find(&w->inputs, recipe, w->options[CHATS].value, given, &w->error) &&
        (!given || reference_check(reference, vocab_size, &is_exact, &w->error));
    free(reference);
    return ok;
}

static bool match_inputs(Work *w) {
    return card_inputs_match(&w->inputs, json_object_get(w->card.setup, "inputs"), &w->error);
}

// It leaves the setup's own value if the option is not given.
static bool put_option(json_t *setup, const char *key, const Option *option, int64_t least,
                       int64_t most, Error *error) {
    int64_t value = json_integer_value(json_object_get(setup, key));
    if (!option_integer(option, least, most, &value, error))
        return false;
    json_put_integer(setup, key, value);
    return true;
}

static bool put_options(Work *w, json_t *setup, int64_t seq_len) {
    const Option *o = w->options;
    return put_option(setup, "steps", &o[STEPS], MIN_STEPS, MAX_STEPS, &w->error) &&
           put_option(setup, "repeats", &o[REPEATS], MIN_REPEATS, MAX_REPEATS, &w->error) &&
           put_option(setup, "long_context", &o[LONG_CONTEXT], seq_len + 1, MAX_CONTEXT, &w->error);
}

static bool check_recipe(Work *w, const Recipe *recipe) {
    if (recipe_pins(recipe, "out"))
        return fail_input(&w->error, "`out` is a run's folder; name the card's with --out");
    if (recipe->data.validation_path.count)
        return fail_input(&w->error, "a card's items hold out a share of data.path; set "
                                     "data.validation_path=null");
    for (size_t i = 0; i < recipe->env.count; i++) {
        const char *variable = recipe->env.items[i];
        if (variable_is_private(variable) || has_absolute_path(variable))
            return fail_input(
                &w->error,
                "env.%.*s may be a secret or has a path of this machine, so a card cannot hold it; "
                "export it in your shell, and set it to null",
                (int)strcspn(variable, "="), variable);
    }
    for (const Setting *s = SETTINGS; s->key; s++) {
        const bool is_an_items = strcmp(s->key, "train.steps") == 0 ||
                                 starts_with(s->key, "checkpoint.") || starts_with(s->key, "eval.");
        if (recipe_pins(recipe, s->key) && is_an_items)
            note(&w->console->notes, "the items set %s for themselves; see --steps", s->key);
        else if (recipe_pins(recipe, s->key) && s->flags & INPUT_ONLY &&
                 !starts_with(s->key, "model."))
            note(&w->console->notes, "%s has no effect on a card", s->key);
    }
    return true;
}

static bool put_words(Work *w) {
    if (w->options[TITLE].value)
        put_text(w->card.stated, "title", w->options[TITLE].value);
    if (w->options[SUMMARY].value)
        put_text(w->card.stated, "summary", w->options[SUMMARY].value);
    return card_refresh(&w->card, &w->error);
}

static bool begin_card(Work *w, const Recipe *recipe, const char *name) {
    const int64_t length = recipe->train.seq_len;
    json_t *setup = json_pack("{s:i, s:i, s:I, s:o}", "steps", 20, "repeats", MIN_REPEATS,
                              "long_context", (json_int_t)min_i64(4 * length, MAX_CONTEXT),
                              "inputs", card_inputs_describe(&w->inputs));
    name = name ? name : recipe->model_config ? recipe->model_config : recipe->model_weights;
    return card_create(&w->card, w->options[OUT].value, recipe, setup,
                       name ? last_component(name) : "glm-5.2-tiny", &w->error) &&
           put_options(w, setup, length) && put_words(w);
}

static void leave_out_verified(Work *w) {
    const json_t *verified = json_object_get(json_object_get(w->card.stated, "claims"), "verified");
    StringList left = {0};
    for (size_t i = 0; i < w->names.count; i++) {
        json_t *name = json_string(w->names.items[i]);
        if (array_has(verified, name))
            verify_print_item(w->console, &w->card, w->names.items[i]);
        else
            string_list_take(&left, string_copy(w->names.items[i]));
        json_decref(name);
    }
    string_list_free(&w->names);
    w->names = left;
}

static bool continue_card(Work *w, const Recipe *recipe) {
    Card *card = &w->card;
    if (!card_open_to_change(card, w->options[OUT].value, &w->error))
        return false;
    char *text = portable_card_recipe(recipe);
    json_t *setup = json_copy(card->setup),
           *changes = recipe_changes(card->recipe_text, text, (ChangeRule){.counts_open = true});
    bool ok = put_options(w, setup, recipe->train.seq_len);
    if (!json_equal(setup, card->setup))
        append_text(changes, "--steps, --repeats or --long-context differs");
    char *list = value_text(changes);
    ok = ok &&
         (!json_array_size(changes) ||
          fail_input(&w->error,
                     "%s holds the card of another recipe (%.1200s); choose another --out",
                     card->folder, list)) &&
         match_inputs(w) && put_words(w);
    if (ok && !w->are_named)
        leave_out_verified(w);
    free(list);
    json_decref(changes);
    json_decref(setup);
    free(text);
    return ok;
}

int verify_make(Console *console, int count, char **arguments) {
    Work w = work_begin(console);
    Draft draft;
    Recipe recipe = {0};
    bool ok =
        arguments_parse(&draft, w.options, OPTION_COUNT, count, arguments, &w.error) &&
        (w.options[OUT].value ||
         fail_input(&w.error, "--out CARD is required; `moxie help verify` has the other uses"));
    char *only = (char *)w.options[ONLY].value;
    ok = ok && choose_items(&w, &only, only != NULL) &&
         draft_load(&draft, &recipe, &console->notes, &w.error) && check_recipe(&w, &recipe) &&
         find_inputs(&w, &recipe, recipe.model.vocab_size);
    const bool exists = ok && folder_has(w.options[OUT].value, "card.yaml");
    ok = ok && (exists ? continue_card(&w, &recipe) : begin_card(&w, &recipe, draft.name));
    recipe_free(&recipe);
    draft_free(&draft);
    return work_end(&w, ok, exists ? card_save : card_write_new);
}

// Settings say where the card's inputs are now. Others are a tuning run's, if it may have them.
static bool read_settings(Work *w, const Draft *settings, bool tunes) {
    Entries entries = {0};
    Recipe places = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < settings->overrides.count; i++) {
        const char *text = settings->overrides.items[i];
        char *key = string_format("%.*s", (int)strcspn(text, "="), text);
        const Setting *s = setting_find(SETTINGS, key);
        if (s && (s->kind == SETTING_PATH || s->kind == SETTING_PATHS) &&
            strcmp(s->key, "out") != 0 && strcmp(s->key, "data.validation_path") != 0)
            ok = entries_add_argument(&entries, text, &w->error) &&
                 setting_assign(s, &places, &entries.items[entries.count - 1], &w->error);
        else if (tunes && !argument_is_shareable(text))
            ok = fail_input(&w->error, "%s may be a secret, so a card cannot hold it", key);
        else if (tunes)
            string_list_take(&w->tuning, string_copy(text));
        else
            ok = fail_input(&w->error,
                            "%s would change the card's recipe; make a new card, or try "
                            "it with `moxie verify tune`",
                            key);
        free(key);
    }
    ok = ok && find_inputs(w, &places, w->card.recipe.model.vocab_size) && match_inputs(w);
    recipe_free(&places);
    entries_free(&entries);
    return ok;
}

int verify_rerun(Console *console, int count, char **arguments) {
    Work w = work_begin(console);
    VerifyArguments a;
    const VerifySyntax syntax = {"rerun CARD [ITEM ...]", 1, SIZE_MAX, true, w.options, WORK + 1};
    const bool ok = verify_arguments_read(&a, syntax, count, arguments, &w.error) &&
                    choose_items(&w, a.words.items + 1, a.words.count - 1) &&
                    card_open_to_change(&w.card, a.words.items[0], &w.error) &&
                    read_settings(&w, &a.settings, false);
    verify_arguments_free(&a);
    return work_end(&w, ok, card_save);
}

int verify_tune(Console *console, int count, char **arguments) {
    Work w = work_begin(console);
    VerifyArguments a;
    const VerifySyntax syntax = {"tune CARD NAME key=value ...", 2, 2, true, w.options, WORK + 1};
    char *name = verify_arguments_read(&a, syntax, count, arguments, &w.error)
                     ? tuning_name(a.words.items[1], &w.error)
                     : NULL;
    if (name)
        string_list_take(&w.names, name);
    w.are_named = true;
    const bool ok = name && card_open_to_change(&w.card, a.words.items[0], &w.error) &&
                    read_settings(&w, &a.settings, true) &&
                    tuning_check(&w.card, &w.tuning, &console->notes, &w.error);
    verify_arguments_free(&a);
    return work_end(&w, ok, card_save);
}

int verify_prepare(Console *console, int count, char **arguments) {
    Work w = work_begin(console);
    VerifyArguments a;
    const VerifySyntax syntax = {"prepare CARD FOLDER", 2, 2, true, w.options, REFERENCE + 1};
    const bool ok = verify_arguments_read(&a, syntax, count, arguments, &w.error) &&
                    card_open(&w.card, a.words.items[0], &w.error) &&
                    read_settings(&w, &a.settings, false);
    w.options[WORK].value = ok ? a.words.items[1] : NULL;
    const int status = work_end(&w, ok, NULL);
    verify_arguments_free(&a);
    return status;
}
