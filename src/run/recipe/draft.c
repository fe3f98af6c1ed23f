#include "run/recipe/draft.h"

#include <stdarg.h>
#include <string.h>

#include "base/text.h"

Draft draft_copy(const Draft *draft) {
    Draft copy = {draft->name, .resumes = draft->resumes, .ranks = draft->ranks};
    string_list_extend(&copy.overrides, &draft->overrides);
    return copy;
}

void draft_free(Draft *draft) {
    string_list_free(&draft->overrides);
}

void draft_set(Draft *draft, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = string_vformat(format, arguments);
    va_end(arguments);
    string_list_take(&draft->overrides, text);
}

void draft_set_integer(Draft *draft, const char *key, int64_t value) {
    draft_set(draft, "%s=%lld", key, (long long)value);
}

void draft_set_words(Draft *draft, const char *settings) {
    while (*(settings += strspn(settings, " "))) {
        const size_t length = strcspn(settings, " ");
        draft_set(draft, "%.*s", (int)length, settings);
        settings += length;
    }
}

static bool is_overridden(const StringList *settings, size_t index) {
    const size_t length = strcspn(settings->items[index], "=") + 1;
    for (size_t later = index + 1; later < settings->count; later++) {
        if (strncmp(settings->items[later], settings->items[index], length) == 0)
            return true;
    }
    return false;
}

char *draft_changes(const Draft *draft, const Draft *base) {
    StringList changes = {0};
    for (size_t i = base->overrides.count; i < draft->overrides.count; i++) {
        if (!is_overridden(&draft->overrides, i))
            string_list_add(&changes, draft->overrides.items[i]);
    }
    char *text = string_list_join(&changes, " ");
    string_list_free(&changes);
    return text;
}

bool draft_sets_out(const Draft *draft) {
    for (size_t i = 0; i < draft->overrides.count; i++) {
        if (starts_with_any_case(draft->overrides.items[i], "out="))
            return true;
    }
    return false;
}

bool draft_load(const Draft *draft, Recipe *recipe, const Notes *notes, Error *error) {
    if (draft->resumes)
        return recipe_load_to_resume(recipe, draft->name, &draft->overrides, draft->ranks, notes,
                                     error);
    return recipe_load(recipe, draft->name, (const char *const *)draft->overrides.items,
                       draft->overrides.count, notes, error);
}
