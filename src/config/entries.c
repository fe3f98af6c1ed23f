#include "config/entries.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

Entry *entries_append(Entries *entries, char *key, Source source, char *origin) {
    entries->items = grow(entries->items, entries->count, sizeof *entries->items);
    Entry *entry = &entries->items[entries->count++];
    *entry = (Entry){.key = key, .source = source, .origin = origin};
    return entry;
}

void entries_add_value(Entries *entries, const char *key, const char *value, Source source,
                       const char *origin) {
    string_list_take(
        &entries_append(entries, string_copy(key), source, string_copy(origin))->values,
        string_copy(value));
}

void entries_add_copy(Entries *entries, const Entry *entry, Source source) {
    Entry *copy =
        entries_append(entries, string_copy(entry->key), source, string_copy(entry->origin));
    copy->is_list = entry->is_list;
    for (size_t i = 0; i < entry->values.count; i++)
        string_list_take(&copy->values, string_copy(entry->values.items[i]));
}

const Entry *entries_find(const Entries *entries, const char *key) {
    return entries_find_up_to(entries, key, SOURCE_COMMAND_LINE);
}

const Entry *entries_find_up_to(const Entries *entries, const char *key, Source latest) {
    const Entry *found = NULL;
    for (size_t i = 0; i < entries->count; i++) {
        const Entry *entry = &entries->items[i];
        if (entry->source <= latest && is_same_key(entry->key, key) &&
            (!found || entry->source >= found->source))
            found = entry;
    }
    return found;
}

const char *entry_scalar(const Entry *entry) {
    return entry && !entry->is_list && entry->values.count ? entry->values.items[0] : NULL;
}

void entries_absorb(Entries *entries, Entries *more, const Entry *left_out) {
    for (size_t i = 0; i < more->count; i++) {
        if (&more->items[i] != left_out) {
            *entries_append(entries, NULL, 0, NULL) = more->items[i];
            more->items[i] = (Entry){0};
        }
    }
    entries_free(more);
}

void entries_free(Entries *entries) {
    for (size_t i = 0; i < entries->count; i++) {
        free(entries->items[i].key);
        free(entries->items[i].origin);
        string_list_free(&entries->items[i].values);
    }
    free(entries->items);
    *entries = (Entries){0};
}

static char *json_scalar_text(const json_t *value) {
    switch (json_typeof(value)) {
    case JSON_STRING:
        return string_copy(json_string_value(value));
    case JSON_INTEGER:
        return string_format("%" JSON_INTEGER_FORMAT, json_integer_value(value));
    case JSON_REAL:
        return string_copy(format_real(json_real_value(value)).text);
    case JSON_TRUE:
        return string_copy("true");
    case JSON_FALSE:
        return string_copy("false");
    default: // only inside a list, where no setting accepts it
        return string_copy(json_is_null(value) ? "null" : "(nested value)");
    }
}

static bool add_json_value(Entries *entries, const char *key, json_t *value, const char *name,
                           Source source, Error *error) {
    if (json_array_size(value) > MAX_KEYS)
        return fail_input(error, "%s: %s has over %d values", name, key, MAX_KEYS);
    Entry *entry = entries_append(entries, string_copy(key), source, string_copy(name));
    entry->is_list = json_is_array(value);
    for (size_t i = 0; i < json_array_size(value); i++)
        string_list_take(&entry->values, json_scalar_text(json_array_get(value, i)));
    if (!entry->is_list && !json_is_null(value))
        string_list_take(&entry->values, json_scalar_text(value));
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): the object has only settings and their sections
bool entries_add_json(Entries *entries, json_t *object, const char *name, const char *prefix,
                      Source source, Error *error) {
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        char *whole = string_format("%s%s%s", prefix, key, json_is_object(value) ? "." : "");
        const bool ok = json_is_object(value)
                            ? entries_add_json(entries, value, name, whole, source, error)
                            : add_json_value(entries, whole, value, name, source, error);
        free(whole);
        if (!ok)
            return false;
    }
    return true;
}

static bool is_bracketed(const char *value) {
    const size_t length = strlen(value);
    return length >= 2 && ((value[0] == '[' && value[length - 1] == ']') ||
                           (value[0] == '{' && value[length - 1] == '}'));
}

bool entries_add_argument(Entries *entries, const char *argument, Error *error) {
    const char *equals = strchr(argument, '=');
    if (!equals || equals == argument)
        return fail_input(error, "expected key=value, not '%s'", argument);
    char *key = string_format("%.*s", (int)(equals - argument), argument);
    const char *value = equals + 1;
    if (is_bracketed(value)) {
        char *yaml = string_format("%s: %s", key, value);
        const bool ok =
            entries_add_yaml(entries, yaml, "command line", "", SOURCE_COMMAND_LINE, error);
        free(yaml);
        free(key);
        return ok;
    }
    Entry *entry = entries_append(entries, key, SOURCE_COMMAND_LINE, string_copy("command line"));
    if (*value && strcasecmp(value, "null") != 0)
        string_list_take(&entry->values, string_copy(value));
    return true;
}

const char *name_in_section(const char *key, const char *section) {
    const size_t length = strlen(section);
    return strncasecmp(key, section, length) == 0 && key[length] == '.' ? key + length + 1 : NULL;
}
