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

void settings_add_model(Draft *settings, const WorkFolder *work, const char *weights) {
    weights = weights ? weights : work_input(work, IN_WEIGHTS);
    if (weights)
        draft_set(settings, "model.weights=%s", weights);
    if (work_input(work, IN_TOKENIZER))
        draft_set(settings, "data.tokenizer=%s", work_input(work, IN_TOKENIZER));
    settings_override(settings, work, "indexer.dense_steps=0 indexer.warmup_steps=0");
}

void settings_add_data(Draft *settings, const WorkFolder *work, InputRole role) {
    const json_t *names = json_object_get(work->inputs->given[role], "names");
    const char *name = names             ? work_input(work, role)
                       : role == IN_TEXT ? "text.txt"
                                         : "chats.jsonl";
    // A single name with a comma in it is written as JSON too, or it would be read as a list.
    char *value = json_array_size(names) > 1 || strchr(name, ',') ? json_dumps(names, JSON_COMPACT)
                                                                  : string_copy(name);
    settings_override(settings, work, "data.mock=false");
    draft_set(settings, "data.path=%s", value);
    if (work->card->recipe.train.force_balance) // Setting data.path would turn it off.
        draft_set(settings, "train.force_balance=true");
    if (starts_with(work->card->recipe_text, "version: 1\n")) // Keep version 1's data split.
        draft_set_words(settings, "data.version=1 data.too_long=drop");
    if (role != IN_TEXT || !names)
        settings_override(settings, work, "data.weights=null data.format=auto data.field=null");
    if (!names || json_object_get(work->inputs->links, "cache"))
        draft_set(settings, "data.cache=cache");
    free(value);
}

Draft settings_for_learning(const WorkFolder *work, const char *weights, InputRole role,
                            int64_t steps) {
    Draft settings = {0};
    settings_add_model(&settings, work, weights);
    settings_add_data(&settings, work, role);
    settings_override(&settings, work, "train.force_balance=false lora.rank=0");
    if (work->card->recipe.data.validation == 0)
        draft_set(&settings, "data.validation=0.05");
    const OptimizerSettings *optimizer = &work->card->recipe.optimizer;
    // A warm-up that is given in steps could outlast so short a run.
    if (steps < work->card->recipe.train.steps && optimizer->warmup >= fmax(1, (double)steps / 4))
        draft_set(&settings, "optimizer.warmup=0.1");
    draft_set_integer(&settings, "eval.sequences", HELD_OUT_SEQUENCES);
    draft_set_integer(&settings, "train.steps", steps);
    return settings;
}

// Adds each key once, with its last value, at the position where it first occurs.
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

// Maps the paths in a run's recipe to their names in the work folder. The links in a glob pattern
// are not resolved, so each input is also listed by its path through the link.
static json_t *path_names(WorkFolder *work) {
    json_t *names = json_copy(work->inputs->names), *name;
    const char *path;
    json_object_foreach (work->inputs->names, path, name)
        json_object_set(names, work_path(work, json_string_value(name)), name);
    return names;
}

static bool run_training(WorkFolder *work, const Draft *settings, const char *out, Error *error) {
    Recipe recipe;
    bool ok = draft_load(&(Draft){work_path(work, "recipe.yaml"), settings->overrides}, &recipe,
                         NULL, error);
    if (ok) {
        const bool launches = recipe_devices(&recipe) > 1 || recipe.env.count;
        Draft command = command_of(launches ? "launch" : "train", "recipe.yaml", NULL);
        if (launches) {
            draft_set_words(&command, "--target local --devices");
            draft_set(&command, "%lld", (long long)recipe_devices(&recipe));
        }
        add_settings(&command, settings);
        draft_set(&command, "out=%s", out);
        ok = work_run(work, &command, NULL, error);
    } else {
        work->failure = FAILURE_BAD_INPUT;
    }
    recipe_free(&recipe);
    return ok;
}

bool work_train(WorkFolder *work, const Draft *settings, const char *out, const char *run,
                Error *error) {
    bool ok = run_training(work, settings, out, error);
    if (!run || (!ok && work->failure != FAILURE_RUN))
        return ok;
    json_t *names = path_names(work);
    ok &= evidence_add_run(work->evidence, run, work_path(work, out), INT64_MAX, names,
                           ok ? error : &(Error){0});
    json_decref(names);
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
    Draft settings = settings_for_pretraining(work),
          export = command_of("export", "pretrain", "model", NULL);
    const bool ok = work_require_input(work, IN_TEXT, error) &&
                    work_train(work, &settings, "pretrain", NULL, error) &&
                    work_run(work, &export, NULL, error);
    draft_free(&export);
    draft_free(&settings);
    return ok;
}

const char *work_model_path(WorkFolder *work, const char *name) {
    const char *path = work_path(work, name);
    return path_exists(path) ? path : name;
}
