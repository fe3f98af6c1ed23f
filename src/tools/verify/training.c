#include "tools/verify/training.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "tools/plan/plan.h"
#include "tools/verify/runs.h"

enum { HELD_OUT_SEQUENCES = 2 };

void settings_want(Draft *settings, const WorkFolder *bench, const char *words) {
    Draft wanted = {0};
    draft_set_words(&wanted, words);
    for (size_t i = 0; i < wanted.overrides.count; i++) {
        char *key = wanted.overrides.items[i], *value = strchr(key, '=');
        REQUIRE(value);
        *value++ = '\0';
        char *present = setting_describe(setting_find(SETTINGS, key), &bench->card->recipe);
        if (strcmp(present, value) != 0)
            draft_set(settings, "%s=%s", key, value);
        free(present);
    }
    draft_free(&wanted);
}

Draft settings_begin(const WorkFolder *bench, const char *weights) {
    Draft settings = {0};
    weights = weights ? weights : bench_input(bench, IN_WEIGHTS);
    if (weights)
        draft_set(&settings, "model.weights=%s", weights);
    if (bench_input(bench, IN_TOKENIZER))
        draft_set(&settings, "data.tokenizer=%s", bench_input(bench, IN_TOKENIZER));
    settings_want(&settings, bench, "indexer.dense_steps=0 indexer.warmup_steps=0");
    return settings;
}

void settings_add_data(Draft *settings, const WorkFolder *bench, InputRole role) {
    const json_t *names = json_object_get(bench->inputs->given[role], "names");
    const char *name = names             ? bench_input(bench, role)
                       : role == IN_TEXT ? "text.txt"
                                         : "chats.jsonl";
    // A lone name with a comma in it would be taken for a list if it were a pattern.
    char *value = json_array_size(names) > 1 || strchr(name, ',') ? json_dumps(names, JSON_COMPACT)
                                                                  : string_copy(name);
    settings_want(settings, bench, "data.mock=false");
    draft_set(settings, "data.path=%s", value);
    if (bench->card->recipe.train.force_balance) // giving data would turn it off
        draft_set(settings, "train.force_balance=true");
    if (starts_with(bench->card->recipe_text, "version: 1\n")) // so that the split is as it was
        draft_set_words(settings, "data.version=1 data.too_long=drop");
    if (role != IN_TEXT || !names)
        settings_want(settings, bench, "data.weights=null data.format=auto data.field=null");
    if (!names || json_object_get(bench->inputs->links, "cache"))
        draft_set(settings, "data.cache=cache");
    free(value);
}

Draft settings_to_learn(const WorkFolder *bench, const char *weights, InputRole role,
                        int64_t steps) {
    Draft settings = settings_begin(bench, weights);
    settings_add_data(&settings, bench, role);
    settings_want(&settings, bench, "train.force_balance=false lora.rank=0");
    if (bench->card->recipe.data.validation == 0)
        draft_set(&settings, "data.validation=0.05");
    const OptimizerSettings *optimizer = &bench->card->recipe.optimizer;
    if (steps < bench->card->recipe.train.steps && optimizer->warmup >= fmax(1, (double)steps / 4))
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

void settings_stand_still(Draft *settings, const WorkFolder *bench) {
    draft_set_words(settings, "train.steps=1 optimizer.lr=0");
    settings_want(settings, bench, "optimizer.router_bias_rate=0 optimizer.name=adamw");
}

static bool begin_command(Draft *words, WorkFolder *bench, const Draft *settings, Error *error) {
    char *path = bench_path(bench, "recipe.yaml");
    const Draft draft = {path, settings->overrides};
    Recipe recipe;
    const bool ok = draft_load(&draft, &recipe, NULL, error);
    if (!ok) {
        bench->setback = SETBACK_REFUSED;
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
static json_t *path_names(const WorkFolder *bench) {
    json_t *names = json_copy(bench->inputs->names), *name;
    const char *path;
    json_object_foreach (bench->inputs->names, path, name) {
        char *inside = bench_path(bench, json_string_value(name));
        json_object_set(names, inside, name);
        free(inside);
    }
    return names;
}

bool bench_train(WorkFolder *bench, const Draft *settings, const char *out, const char *run,
                 Error *error) {
    Draft words = {0};
    const bool begun = begin_command(&words, bench, settings, error);
    add_settings(&words, settings);
    draft_set(&words, "out=%s", out);
    bool ok = begun && bench_run(bench, &words, NULL, error);
    draft_free(&words);
    if (!run || (!ok && bench->setback != SETBACK_FAILED))
        return ok;
    char *folder = bench_path(bench, out);
    json_t *names = path_names(bench);
    ok &=
        evidence_add_run(bench->evidence, run, folder, INT64_MAX, names, ok ? error : &(Error){0});
    json_decref(names);
    free(folder);
    return ok;
}

Draft settings_to_pretrain(const WorkFolder *bench) {
    const int64_t steps = card_setup(bench->card, "steps");
    Draft settings = settings_to_learn(bench, NULL, IN_TEXT, steps);
    draft_set_integer(&settings, "checkpoint.every", steps);
    return settings;
}

bool bench_model(WorkFolder *bench, const char **name, Error *error) {
    *name = bench_input(bench, IN_WEIGHTS);
    if (*name)
        return true;
    *name = "model";
    Draft settings = settings_to_pretrain(bench), export = {0};
    draft_set_words(&export, "export pretrain model");
    const bool ok = bench_needs(bench, IN_TEXT, error) &&
                    bench_train(bench, &settings, "pretrain", NULL, error) &&
                    bench_run(bench, &export, NULL, error);
    draft_free(&export);
    draft_free(&settings);
    return ok;
}

char *bench_model_path(const WorkFolder *bench, const char *name) {
    char *path = bench_path(bench, name);
    if (path_exists(path))
        return path;
    free(path);
    return string_copy(name);
}
