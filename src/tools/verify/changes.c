#include "tools/verify/changes.h"

#include <stdlib.h>
#include <string.h>

#include "config/entries.h"
#include "config/variables.h"
#include "tools/verify/values.h"

static const char BOOKKEEPING[] =
    "version superseded storage checkpoint. log. eval. lease. data.path "
    "data.tokenizer model.weights proxy. cluster.hardware";

static bool is_listed(const char *list, const char *key) {
    while (list && *(list += strspn(list, " "))) {
        const size_t length = strcspn(list, " ");
        if (strncmp(list, key, length) == 0 && (list[length - 1] == '.' || !key[length]))
            return true;
        list += length;
    }
    return false;
}

static char *entry_text(const Entry *entry) {
    return entry && entry->values.count ? string_list_join(&entry->values, ", ") : string_copy("");
}

static void add_change(json_t *changes, const char *key, const Entry *before, const Entry *after,
                       ChangeRule rule) {
    const bool is_variable = starts_with(key, "env.");
    if (is_listed(BOOKKEEPING, key) || is_listed(rule.ignored, key) ||
        !(is_variable || (before && after)))
        return;
    char *was = entry_text(before), *is = entry_text(after);
    // An earlier release's card may have a private variable, which no run records any longer.
    char *variable = string_format("%s=%s", key + (is_variable ? strlen("env.") : 0), was);
    const bool is_unrecorded = is_variable && !after && !variable_is_shareable(variable);
    free(variable);
    if (!is_unrecorded && strcmp(was, is) != 0 && (*was || rule.counts_open || is_variable))
        append_text(changes, "%s is %s%s%s", key, *is ? is : "null", *was ? ", not " : "", was);
    free(is);
    free(was);
}

json_t *recipe_changes(const char *base, const char *changed, ChangeRule rule) {
    Entries before = {0}, after = {0};
    json_t *changes = json_array();
    Error error;
    if (!entries_add_yaml(&before, base, "a recipe", "", SOURCE_RECIPE, &error) ||
        !entries_add_yaml(&after, changed, "a recipe", "", SOURCE_RECIPE, &error))
        append_text(changes, "%s", error.message);
    for (size_t i = 0; i < after.count; i++) {
        const Entry *entry = &after.items[i];
        add_change(changes, entry->key, entries_find(&before, entry->key), entry, rule);
    }
    for (size_t i = 0; i < before.count; i++) {
        if (!entries_find(&after, before.items[i].key))
            add_change(changes, before.items[i].key, &before.items[i], NULL, rule);
    }
    entries_free(&after);
    entries_free(&before);
    return changes;
}
