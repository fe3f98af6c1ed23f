#include "config/draft.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

Draft draft_copy(const Draft *draft) {
    Draft copy = {draft->name};
    for (size_t i = 0; i < draft->overrides.count; i++)
        string_list_take(&copy.overrides, string_copy(draft->overrides.items[i]));
    return copy;
}

void draft_free(Draft *draft) {
    string_list_free(&draft->overrides);
}

void draft_set(Draft *draft, const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vasprintf(&text, format, arguments) >= 0);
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

char *draft_changes(const Draft *draft, const Draft *base) {
    const size_t old = base->overrides.count;
    return string_list_join(
        &(StringList){draft->overrides.items + old, draft->overrides.count - old}, " ");
}

bool draft_load(const Draft *draft, Recipe *recipe, const Notes *notes, Error *error) {
    return recipe_load(recipe, draft->name, (const char *const *)draft->overrides.items,
                       draft->overrides.count, notes, error);
}
