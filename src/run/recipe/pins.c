#include "run/recipe/pins.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "config/hub_name.h"
#include "config/model_source.h"
#include "config/recipe.h"
#include "config/stored_run.h"
#include "io/hub/model_folder.h"

static void pin(Entries *entries, const char *name, const char *pinned) {
    static const char *const KEYS[] = {"model.config", "model.weights", "data.tokenizer"};
    char *unpinned = string_copy(name); // it is one of the values that are freed
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        const Entry *entry = entries_find(entries, KEYS[i]);
        if (entry_scalar(entry) && strcmp(entry_scalar(entry), unpinned) == 0) {
            free(entry->values.items[0]);
            entry->values.items[0] = string_copy(pinned);
        }
    }
    free(unpinned);
}

static bool may_move(const char *text, HubName *name) {
    return text && hub_is_name(text) && hub_name_parse(name, text) && !is_commit(name->revision);
}

static void adopt(Entries *entries, const char *key, const char *out, const Notes *notes) {
    const char *text = entry_scalar(entries_find(entries, key));
    HubName name, theirs;
    if (!may_move(text, &name))
        return;
    Entries stored = {0};
    const char *before = stored_run_read(&stored, out, SOURCE_RECIPE, &(Error){0})
                             ? entry_scalar(entries_find(&stored, key))
                             : NULL;
    char *as_path = path_absolute(text);
    if (before && strcmp(before, as_path) == 0) { // no name at all, but a folder that has gone
        pin(entries, text, before);
    } else if (before && hub_name_parse(&theirs, before) && is_commit(theirs.revision) &&
               strcmp(name.repository, theirs.repository) == 0) {
        note(notes, "%s stays at %s, as in the run in %s", key, before, out);
        pin(entries, text, before);
    }
    free(as_path);
    entries_free(&stored);
}

void pins_adopt(Entries *entries, const Notes *notes) {
    char *out = stored_run_folder(entries);
    adopt(entries, "model.weights", out, notes);
    adopt(entries, "data.tokenizer", out, notes);
    free(out);
}

bool pins_read_config(Entries *entries, const char *name, bool trusts_cache, const Notes *notes,
                      Error *error) {
    ModelFolder folder;
    char *path = NULL;
    const bool ok =
        (trusts_cache ? model_folder_reopen : model_folder_open)(&folder, name, notes, error) &&
        model_folder_require(&folder, "config.json", &path, error) &&
        model_config_read(entries, folder.path, error);
    if (ok)
        pin(entries, name, folder.name);
    free(path);
    model_folder_close(&folder);
    return ok;
}
