#include "config/entries.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "base/yaml_tree.h"

Entry *entries_append(Entries *entries, char *key, Source source, char *origin) {
    entries->items = grow(entries->items, entries->count, sizeof *entries->items);
    Entry *entry = &entries->items[entries->count++];
    *entry = (Entry){.key = key, .source = source, .origin = origin};
    return entry;
}

void entries_add_value(Entries *entries, const char *key, const char *value, Source source,
                       const char *origin) {
    Entry *entry = entries_append(entries, string_copy(key), source, string_copy(origin));
    string_list_add(&entry->values, value);
}

void entries_add_copy(Entries *entries, const Entry *entry, Source source) {
    Entry *copy =
        entries_append(entries, string_copy(entry->key), source, string_copy(entry->origin));
    copy->is_list = entry->is_list;
    string_list_extend(&copy->values, &entry->values);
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

void entries_merge(Entries *entries, Entries *more, const Entry *left_out) {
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

// Flattens a YAML tree into entries with dotted keys.
typedef struct {
    Entries *entries;
    size_t first_entry; // index of the first entry that came from this file
    const char *name;
    Source source;
    Error *error;
} YamlFlattener;

static char *origin_of(const YamlFlattener *f, const YamlNode *node) {
    return f->source == SOURCE_COMMAND_LINE ? string_copy(f->name)
                                            : string_format("%s:%zu", f->name, node->line);
}

static bool refuse(const YamlFlattener *f, const YamlNode *node, const char *problem) {
    char *origin = origin_of(f, node);
    error_set(f->error, ERROR_INPUT, "%s: %s", origin, problem);
    free(origin);
    return false;
}

static bool add_yaml_item(const YamlFlattener *f, Entry *entry, const YamlNode *item) {
    if (entry->values.count >= MAX_KEYS)
        return refuse(f, item, "the list is too long");
    if (item->kind != YAML_KIND_SCALAR)
        return refuse(f, item, "a list may hold only single values");
    string_list_add(&entry->values, item->text);
    return strlen(item->text) <= 4096 || refuse(f, item, "a value may be at most 4096 bytes");
}

static bool add_yaml_value(const YamlFlattener *f, const char *key, const YamlNode *value) {
    Entries *entries = f->entries;
    if (entries->count - f->first_entry >= MAX_KEYS)
        return refuse(f, value, "there are too many keys");
    Entry *entry = entries_append(entries, string_copy(key), f->source, origin_of(f, value->key));
    for (const Entry *other = entries->items + f->first_entry; other < entry; other++) {
        // Variables' names are case-sensitive: people set both http_proxy and HTTP_PROXY.
        if ((name_in_section(key, "env") ? strcmp : strcasecmp)(other->key, key) == 0)
            return fail_input(f->error, "%s: %s is set twice (first at %s)", entry->origin, key,
                              other->origin);
    }
    entry->is_list = value->kind == YAML_KIND_LIST;
    bool ok = entry->is_list || yaml_is_null(value) || add_yaml_item(f, entry, value);
    for (size_t i = 0; ok && i < value->count; i++)
        ok = add_yaml_item(f, entry, value->items[i]);
    return ok;
}

// NOLINTNEXTLINE(misc-no-recursion): yaml_parse() limits the depth
static bool add_yaml_mapping(const YamlFlattener *f, const char *prefix, const YamlNode *mapping) {
    bool ok = true;
    for (size_t i = 0; ok && i < mapping->count; i++) {
        const YamlNode *value = mapping->items[i];
        if (strlen(prefix) + strlen(value->key->text) > MAX_KEY_LENGTH)
            return refuse(f, value->key, "the key is too long");
        const bool is_section = value->kind == YAML_KIND_MAPPING;
        char *key = string_format("%s%s%s", prefix, value->key->text, is_section ? "." : "");
        ok = is_section ? add_yaml_mapping(f, key, value) : add_yaml_value(f, key, value);
        free(key);
    }
    return ok;
}

bool entries_add_yaml(Entries *entries, const char *text, const char *name, const char *prefix,
                      Source source, Error *error) {
    const YamlFlattener flattener = {entries, entries->count, name, source, error};
    YamlNode *root =
        yaml_parse(text, name, source == SOURCE_COMMAND_LINE ? YAML_NO_LINES : 0, error);
    const bool ok = root && add_yaml_mapping(&flattener, prefix, root);
    yaml_free(root);
    return ok;
}

static char *json_scalar_text(const json_t *value) {
    if (json_is_string(value))
        return string_copy(json_string_value(value));
    if (json_is_real(value))
        return string_copy(format_real(json_real_value(value)).text);
    if (json_is_array(value) || json_is_object(value)) // inside a list; no setting accepts it
        return string_copy("(nested value)");
    return allocated(json_dumps(value, JSON_ENCODE_ANY));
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
        string_list_add(&entry->values, value);
    return true;
}

const char *name_in_section(const char *key, const char *section) {
    const size_t length = strlen(section);
    return strncasecmp(key, section, length) == 0 && key[length] == '.' ? key + length + 1 : NULL;
}
