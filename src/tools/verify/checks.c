#include "tools/verify/checks.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "tools/plan/plan.h"
#include "tools/verify/record.h"

enum { HELD_OUT_SEQUENCES = 2 };

void settings_override(Draft *settings, const WorkFolder *work, const char *words) {
    Draft wanted = {0};
    draft_set_words(&wanted, words);
    for (size_t i = 0; i < wanted.overrides.count; i++) {
        char *key = wanted.overrides.items[i], *value = strchr(key, '=');
        REQUIRE(value);
        *value++ = '\0';
        char *present = setting_describe(setting_find(SETTINGS, key), &work->card->recipe);
        if (strcmp(present, value) != 0)
            draft_set(settings, "%s=%s", key, value);
        free(present);
    }
    draft_free(&wanted);
}

Draft settings_begin(const WorkFolder *work, const char *weights) {
    Draft settings = {0};
    weights = weights ? weights : work_input(work, IN_WEIGHTS);
    if (weights)
        draft_set(&settings, "model.weights=%s", weights);
    if (work_input(work, IN_TOKENIZER))
        draft_set(&settings, "data.tokenizer=%s", work_input(work, IN_TOKENIZER));
    settings_override(&settings, work, "indexer.dense_steps=0 indexer.warmup_steps=0");
    return settings;
}

void settings_add_data(Draft *settings, const WorkFolder *work, InputRole role) {
    const json_t *names = json_object_get(work->inputs->given[role], "names");
    const char *name = names             ? work_input(work, role)
                       : role == IN_TEXT ? "text.txt"
                                         : "chats.jsonl";
    // A lone name with a comma in it would be taken for a list if it were a pattern.
    char *value = json_array_size(names) > 1 || strchr(name, ',') ? json_dumps(names, JSON_COMPACT)
                                                                  : string_copy(name);
    settings_override(settings, work, "data.mock=false");
    draft_set(settings, "data.path=%s", value);
    if (work->card->recipe.train.force_balance) // giving data would turn it off
        draft_set(settings, "train.force_balance=true");
    if (starts_with(work->card->recipe_text, "version: 1\n")) // so that the split is as it was
        draft_set_words(settings, "data.version=1 data.too_long=drop");
    if (role != IN_TEXT || !names)
        settings_override(settings, work, "data.weights=null data.format=auto data.field=null");
    if (!names || json_object_get(work->inputs->links, "cache"))
        draft_set(settings, "data.cache=cache");
    free(value);
}

Draft settings_for_learning(const WorkFolder *work, const char *weights, InputRole role,
                            int64_t steps) {
    Draft settings = settings_begin(work, weights);
    settings_add_data(&settings, work, role);
    settings_override(&settings, work, "train.force_balance=false lora.rank=0");
    if (work->card->recipe.data.validation == 0)
        draft_set(&settings, "data.validation=0.05");
    const OptimizerSettings *optimizer = &work->card->recipe.optimizer;
    if (steps < work->card->recipe.train.steps && optimizer->warmup >= fmax(1, (double)steps / 4))
        draft_set(&settings, "optimizer.warmup=0.1"); // in steps, it would outlast so short a run
    draft_set_integer(&settings, "eval.sequences", HELD_OUT_SEQUENCES);
    draft_set_integer(&settings, "train.steps", steps);
    return settings;
}

// Each key once, with its last value, in the place where it came first.
static void add_settings(Draft *words, const Draft *settings) {
    const StringList *all = &settings->overrides;
    for (size_t i = 0; i < all->count; i++) {
        const size_t length = strcspn(all->items[i], "=") + 1;
        size_t first = i, last = i;
        for (size_t other = 0; other < all->count; other++) {
            if (strncmp(all->items[other], all->items[i], length) == 0)
                first = other < first ? other : first, last = other;
        }
        if (first == i)
            draft_set(words, "%s", all->items[last]);
    }
}

void settings_freeze(Draft *settings, const WorkFolder *work) {
    draft_set_words(settings, "train.steps=1 optimizer.lr=0");
    settings_override(settings, work, "optimizer.router_bias_rate=0 optimizer.name=adamw");
}

static bool begin_command(Draft *words, WorkFolder *work, const Draft *settings, Error *error) {
    char *path = work_path(work, "recipe.yaml");
    const Draft draft = {path, settings->overrides};
    Recipe recipe;
    const bool ok = draft_load(&draft, &recipe, NULL, error);
    if (!ok) {
        work->failure = FAILURE_BAD_INPUT;
    } else if (recipe_devices(&recipe) > 1 || recipe.env.count) {
        draft_set_words(words, "launch recipe.yaml --target local --devices");
        draft_set(words, "%lld", (long long)recipe_devices(&recipe));
    } else {
        draft_set_words(words, "train recipe.yaml");
    }
    recipe_free(&recipe);
    free(path);
    return ok;
}

// A pattern is not resolved, so a run has it by its link.
static json_t *path_names(const WorkFolder *work) {
    json_t *names = json_copy(work->inputs->names), *name;
    const char *path;
    json_object_foreach (work->inputs->names, path, name) {
        char *inside = work_path(work, json_string_value(name));
        json_object_set(names, inside, name);
        free(inside);
    }
    return names;
}

bool work_train(WorkFolder *work, const Draft *settings, const char *out, const char *run,
                Error *error) {
    Draft words = {0};
    const bool begun = begin_command(&words, work, settings, error);
    add_settings(&words, settings);
    draft_set(&words, "out=%s", out);
    bool ok = begun && work_run(work, &words, NULL, error);
    draft_free(&words);
    if (!run || (!ok && work->failure != FAILURE_RUN))
        return ok;
    char *folder = work_path(work, out);
    json_t *names = path_names(work);
    ok &= evidence_add_run(work->evidence, run, folder, INT64_MAX, names, ok ? error : &(Error){0});
    json_decref(names);
    free(folder);
    return ok;
}

Draft settings_for_pretraining(const WorkFolder *work) {
    const int64_t steps = card_setup(work->card, "steps");
    Draft settings = settings_for_learning(work, NULL, IN_TEXT, steps);
    draft_set_integer(&settings, "checkpoint.every", steps);
    return settings;
}

bool work_model(WorkFolder *work, const char **name, Error *error) {
    *name = work_input(work, IN_WEIGHTS);
    if (*name)
        return true;
    *name = "model";
    Draft settings = settings_for_pretraining(work), export = {0};
    draft_set_words(&export, "export pretrain model");
    const bool ok = work_require_input(work, IN_TEXT, error) &&
                    work_train(work, &settings, "pretrain", NULL, error) &&
                    work_run(work, &export, NULL, error);
    draft_free(&export);
    draft_free(&settings);
    return ok;
}

char *work_model_path(const WorkFolder *work, const char *name) {
    char *path = work_path(work, name);
    if (path_exists(path))
        return path;
    free(path);
    return string_copy(name);
}
