// Pins a recipe's model and tokenizer.
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "config/hub_name.h"
#include "config/recipe.h"
#include "config/stored_run.h"
#include "io/hub/model_folder.h"
#include "run/recipe/load.h"

static void replace(char **field, const char *value) {
    char *copy = string_copy(value);
    free(*field);
    *field = copy;
}

// Pins `field`, and `other` too if it is the same name.
static bool pin(char **field, char **other, const char *key, const Notes *notes, Error *error) {
    HubName name;
    if (!*field || !hub_is_name(*field) ||
        (hub_name_parse(&name, *field) && is_commit(name.revision)))
        return true;
    ModelFolder folder;
    const bool ok = model_folder_open(&folder, *field, notes, error);
    if (ok && *other && strcmp(*other, *field) == 0)
        replace(other, folder.name);
    if (ok)
        replace(field, folder.name);
    model_folder_close(&folder);
    return ok || fail_within(error, "%s", key);
}

// One of a run's settings, or NULL. The caller frees it.
static char *stored_value(const char *run, const char *key) {
    Entries stored = {0};
    const char *value = stored_run_read(&stored, run, SOURCE_RECIPE, &(Error){0})
                            ? entry_scalar(entries_find(&stored, key))
                            : NULL;
    char *copy = value ? string_copy(value) : NULL;
    entries_free(&stored);
    return copy;
}

static void fall_back_on_own_tokenizer(Recipe *recipe, const Notes *notes) {
    const char *name = recipe->data.tokenizer, *out = recipe->out;
    if (*name != '/' || path_exists(name))
        return;
    char *stored = stored_value(out, "data.tokenizer"), *base = string_format("%s/base", out);
    if (stored && (strcmp(stored, name) == 0 || strcmp(stored, out) == 0) && path_is_folder(base)) {
        note(notes, "%s is gone, so the tokenizer is the run's own copy", name);
        replace(&recipe->data.tokenizer, out);
    }
    free(base);
    free(stored);
}

static bool take_models_tokenizer(Recipe *recipe, bool reads_text, const Notes *notes,
                                  Error *error) {
    static const char *const FILES[] = {"tokenizer.json", "tiktoken.model"};
    const char *weights = recipe->model_weights;
    const bool is_run = folder_is_run(weights);
    char *home = string_format(is_run ? "%s/base" : "%s", weights), *path = NULL;
    ModelFolder folder = {0};
    bool ok = true;
    if (hub_is_name(home) || path_is_folder(home)) { // reading the weights reports a missing folder
        ok = model_folder_open(&folder, home, notes, error);
        for (size_t i = 0; ok && !path && i < COUNT_OF(FILES); i++)
            ok = model_folder_find(&folder, FILES[i], &path, error);
    }
    const bool needs_one = ok && folder.path && reads_text && recipe->model.vocab_size > 256;
    if (path)
        replace(&recipe->data.tokenizer, weights);
    else if (is_run) // without its base, it still says which it used
        recipe->data.tokenizer = stored_value(weights, "data.tokenizer");
    else if (needs_one && folder.guessed)
        ok = fail_input(error,
                        "the cache has no tokenizer of %s, and the hub cannot be asked for "
                        "one; set data.tokenizer",
                        weights);
    else if (needs_one)
        ok = fail_input(error,
                        "%s has no tokenizer.json or tiktoken.model, and its %lld tokens are not "
                        "bytes; set data.tokenizer to its tokenizer, or to bytes",
                        weights, (long long)recipe->model.vocab_size);
    model_folder_close(&folder);
    free(path);
    free(home);
    return ok || fail_within(error, "model.weights");
}

static bool locate(Recipe *recipe, bool reads_text, const Notes *notes, Error *error) {
    const char *weights = recipe->model_weights;
    // Commands that write no run leave `out` at its default, which may well be the run to read.
    if (weights && recipe_gives(recipe, "out") && strcmp(weights, recipe->out) == 0)
        return fail_input(error,
                          "model.weights and `out` are both %s; choose another `out`, or resume "
                          "a run with the command that began it",
                          weights);
    if (!pin(&recipe->model_weights, &recipe->data.tokenizer, "model.weights", notes, error) ||
        !pin(&recipe->data.tokenizer, &recipe->model_weights, "data.tokenizer", notes, error))
        return false;
    if (recipe->model_weights && !recipe->data.tokenizer &&
        !take_models_tokenizer(recipe, reads_text, notes, error))
        return false;
    if (!recipe->data.tokenizer || strcasecmp(recipe->data.tokenizer, "bytes") == 0)
        replace(&recipe->data.tokenizer, "bytes");
    fall_back_on_own_tokenizer(recipe, notes);
    return true;
}

bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error) {
    return locate(recipe, recipe->data.path.count && !recipe->data.mock, notes, error);
}

bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error) {
    return locate(recipe, true, notes, error);
}
