#include "run/recipe/locate.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/text.h"
#include "config/hub_name.h"
#include "config/model_source.h"
#include "config/stored_run.h"
#include "io/hub/peft_folder.h"
#include "run/recipe/adapter_defaults.h"

static void replace(char **field, const char *value) {
    char *copy = string_copy(value);
    free(*field);
    *field = copy;
}

static void pin_entries(Entries *entries, const char *name, const char *pinned) {
    static const char *const KEYS[] = {"model.config", "model.weights", "data.tokenizer"};
    char *unpinned = string_copy(name); // `name` may be freed by replace() below
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const Entry *entry = entries_find(entries, KEYS[i]);
        if (entry_scalar(entry) && strcmp(entry_scalar(entry), unpinned) == 0)
            replace(entry->values.items, pinned);
    }
    free(unpinned);
}

// Whether `text` names a branch or a tag on the hub, and not a commit.
static bool is_unpinned(const char *text, HubName *name) {
    return text && hub_is_name(text) && hub_name_parse(name, text) && !is_commit(name->revision);
}

static void pin_to_stored_commit(Entries *entries, const char *key, const char *out,
                                 const Notes *notes) {
    const char *text = entry_scalar(entries_find(entries, key));
    HubName name, stored_name;
    if (!is_unpinned(text, &name))
        return;
    char *before = stored_run_value(out, key);
    char *as_path = path_absolute(text);
    if (before && strcmp(before, as_path) == 0) { // not a hub name, but a folder that was removed
        pin_entries(entries, text, before);
    } else if (before && hub_name_parse(&stored_name, before) && is_commit(stored_name.revision) &&
               strcmp(name.repository, stored_name.repository) == 0) {
        note(notes, "%s stays at %s, the revision that the run in %s uses", key, before, out);
        pin_entries(entries, text, before);
    }
    free(as_path);
    free(before);
}

void hub_pin_to_run_commits(Entries *entries, const Notes *notes) {
    char *out = stored_run_folder(entries);
    pin_to_stored_commit(entries, "model.weights", out, notes);
    pin_to_stored_commit(entries, "data.tokenizer", out, notes);
    free(out);
}

bool hub_read_config_and_pin(Entries *entries, const char *name, bool trains, bool trusts_cache,
                             const Notes *notes, Error *error) {
    ModelFolder folder;
    const bool ok = (trusts_cache ? model_folder_open_cached : model_folder_open)(&folder, name,
                                                                                  notes, error) &&
                    folder_read_settings(entries, &folder, trains, trusts_cache, error);
    if (ok)
        pin_entries(entries, name, folder.name);
    model_folder_close(&folder);
    return ok;
}

// Pins the hub name in `field` to a commit, and `other` too if it holds the same name.
static bool pin(char **field, char **other, const char *key, const Notes *notes, Error *error) {
    if (!is_unpinned(*field, &(HubName){0}))
        return true;
    ModelFolder folder;
    const bool ok = model_folder_open(&folder, *field, notes, error);
    if (ok && *other && strcmp(*other, *field) == 0)
        replace(other, folder.name);
    if (ok)
        replace(field, folder.name);
    model_folder_close(&folder);
    return ok || fail_with_context(error, "%s", key);
}

// If a resumed run's tokenizer no longer exists, uses the copy in the run's base/ folder.
static void fall_back_on_own_tokenizer(Recipe *recipe, const Notes *notes) {
    const char *name = recipe->data.tokenizer, *out = recipe->out;
    if (*name != '/' || path_exists(name))
        return;
    char *stored = stored_run_value(out, "data.tokenizer"), *base = string_format("%s/base", out);
    if (stored && (strcmp(stored, name) == 0 || strcmp(stored, out) == 0) && path_is_folder(base)) {
        note(notes, "%s is gone, so the tokenizer is the run's own copy", name);
        replace(&recipe->data.tokenizer, out);
    }
    free(base);
    free(stored);
}

// data.chat may be a relative path, which is not found if the run is resumed from another working
// directory. The copy in the run's base/ folder is then used.
static void fall_back_on_own_template(Recipe *recipe, const Notes *notes) {
    const char *name = recipe->data.chat;
    if (!recipe->out || !ends_with(name, ".jinja") || path_exists(name))
        return;
    char *stored = stored_run_value(recipe->out, "data.chat"),
         *copy = string_format("%s/base/chat_template.jinja", recipe->out);
    if (stored && strcmp(stored, name) == 0 && path_is_file(copy)) {
        note(notes, "%s is not here, so the chat template is the run's own copy", name);
        replace(&recipe->data.chat, copy);
    }
    free(copy);
    free(stored);
}

static bool use_model_tokenizer(Recipe *recipe, bool reads_text, const Notes *notes, Error *error) {
    static const char *const FILES[] = {"tokenizer.json", "tiktoken.model", NULL};
    const char *weights = recipe->model_weights;
    const bool is_run = folder_is_run(weights);
    char *home = string_format(is_run ? "%s/base" : "%s", weights), *path = NULL;
    ModelFolder folder = {0};
    bool ok = true;
    if (hub_is_name(home) || path_is_folder(home)) { // the weights' loader reports a missing folder
        ok = model_folder_open_holding(&folder, home, FILES, notes, error);
        for (size_t i = 0; ok && !path && FILES[i]; i++)
            ok = model_folder_find(&folder, FILES[i], &path, error);
    }
    const bool needs_one = ok && folder.path && reads_text && recipe->model.vocab_size > 256;
    if (path) // for a PEFT adapter without a tokenizer, `folder` is its base model
        replace(&recipe->data.tokenizer, is_run ? weights : folder.name);
    else if (is_run) // base/ has no tokenizer, but the run's recipe names one
        recipe->data.tokenizer = stored_run_value(weights, "data.tokenizer");
    else if (needs_one && folder.guessed)
        ok = fail_input(error,
                        "the cache has no tokenizer of %s, and it cannot be downloaded from the "
                        "Hugging Face Hub; set data.tokenizer",
                        weights);
    else if (needs_one)
        ok = fail_input(error,
                        "%s has no tokenizer.json or tiktoken.model, and its %lld tokens are not a "
                        "byte vocabulary; set data.tokenizer to its tokenizer, or to bytes",
                        weights, (long long)recipe->model.vocab_size);
    model_folder_close(&folder);
    free(path);
    free(home);
    return ok || fail_with_context(error, "model.weights");
}

static bool locate(Recipe *recipe, bool reads_text, const Notes *notes, Error *error) {
    const char *weights = recipe->model_weights;
    // model.weights may equal `out` only if `out` was left at its default. A command that writes no
    // run, such as `moxie export`, does not set `out`, and may read the run in the default folder.
    if (weights && recipe_set_explicitly(recipe, "out") && strcmp(weights, recipe->out) == 0)
        return fail_input(error,
                          "model.weights and `out` are both %s; choose another `out`, or resume "
                          "a run with the command that began it",
                          weights);
    if (!pin(&recipe->model_weights, &recipe->data.tokenizer, "model.weights", notes, error) ||
        !pin(&recipe->data.tokenizer, &recipe->model_weights, "data.tokenizer", notes, error))
        return false;
    if (recipe->model_weights && !recipe->data.tokenizer &&
        !use_model_tokenizer(recipe, reads_text, notes, error))
        return false;
    if (!recipe->data.tokenizer || strcasecmp(recipe->data.tokenizer, "bytes") == 0)
        replace(&recipe->data.tokenizer, "bytes");
    fall_back_on_own_tokenizer(recipe, notes);
    fall_back_on_own_template(recipe, notes);
    return true;
}

bool recipe_locate(Recipe *recipe, const Notes *notes, Error *error) {
    return locate(recipe, recipe->data.path.count && !recipe->data.mock, notes, error);
}

bool recipe_locate_for_prompts(Recipe *recipe, const Notes *notes, Error *error) {
    return locate(recipe, true, notes, error);
}
