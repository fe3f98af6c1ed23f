// Flattens YAML into entries, event by event.
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <yaml.h>

#include "config/variables.h"

enum { MAX_NESTING = 16, MAX_ANCHORS = 256, MAX_ALIASED_BYTES = 1 << 20, LONGEST_VALUE = 4096 };

typedef struct {
    yaml_parser_t parser;
    yaml_event_t event;
    Entries *entries;
    size_t first_entry; // of this file
    StringList anchor_names, anchor_values;
    size_t aliased_bytes;
    const char *name;
    Source source;
    Error *error;
} Reader;

static char *location(const Reader *reader, yaml_mark_t mark) {
    return reader->source == SOURCE_COMMAND_LINE
               ? string_copy(reader->name)
               : string_format("%s:%zu", reader->name, mark.line + 1);
}

static bool fail_at(Reader *reader, yaml_mark_t mark) {
    char *where = location(reader, mark);
    error_prefix(reader->error, "%s", where);
    free(where);
    return false;
}

static bool refuse(Reader *reader, const char *problem) {
    error_set(reader->error, ERROR_INPUT, "%s", problem);
    return fail_at(reader, reader->event.start_mark);
}

static bool advance(Reader *reader) {
    yaml_event_delete(&reader->event);
    const yaml_parser_t *parser = &reader->parser;
    if (yaml_parser_parse(&reader->parser, &reader->event))
        return true;
    if (parser->error == YAML_MEMORY_ERROR)
        memory_ran_out();
    if (parser->error == YAML_READER_ERROR)
        return fail_input(reader->error, "%s is not UTF-8 or UTF-16 text: %s", reader->name,
                          parser->problem);
    const bool tab =
        parser->buffer.pointer < parser->buffer.last && *parser->buffer.pointer == '\t';
    error_set(reader->error, ERROR_INPUT, "invalid YAML: %s",
              tab ? "indent with spaces, not tabs" : parser->problem);
    return fail_at(reader, parser->problem_mark);
}

static bool is_null(const yaml_event_t *event) {
    if (event->type != YAML_SCALAR_EVENT || event->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;
    const char *text = (const char *)event->data.scalar.value;
    return !*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0;
}

static bool read_alias(Reader *reader, StringList *values) {
    for (size_t i = reader->anchor_names.count; i-- > 0;) {
        if (strcmp(reader->anchor_names.items[i], (const char *)reader->event.data.alias.anchor) !=
            0)
            continue;
        const char *value = reader->anchor_values.items[i];
        if ((reader->aliased_bytes += strlen(value) + 1) > MAX_ALIASED_BYTES)
            return refuse(reader, "the aliases expand to over 1 MiB");
        string_list_take(values, string_copy(value));
        return true;
    }
    return refuse(reader, "an alias must refer to a single value anchored above it");
}

static bool read_scalar(Reader *reader, StringList *values) {
    const yaml_event_t *event = &reader->event;
    if (event->type == YAML_ALIAS_EVENT)
        return read_alias(reader, values);
    if (event->type != YAML_SCALAR_EVENT)
        return refuse(reader, "a list may hold only single values");
    const char *text = (const char *)event->data.scalar.value;
    if (strlen(text) != event->data.scalar.length || event->data.scalar.length > LONGEST_VALUE)
        return refuse(reader, "a value may be at most 4096 bytes, none of them zero");
    if (event->data.scalar.anchor) {
        if (reader->anchor_names.count == MAX_ANCHORS)
            return refuse(reader, "there are too many anchors");
        string_list_take(&reader->anchor_names,
                         string_copy((const char *)event->data.scalar.anchor));
        string_list_take(&reader->anchor_values, string_copy(text));
    }
    string_list_take(values, string_copy(text));
    return true;
}

static bool read_value(Reader *reader, const char *key, yaml_mark_t mark) {
    Entries *entries = reader->entries;
    if (entries->count - reader->first_entry >= MAX_KEYS)
        return refuse(reader, "there are too many keys");
    for (size_t i = reader->first_entry; i < entries->count; i++) {
        // A variable's name has a letter case: people set both http_proxy and HTTP_PROXY.
        if ((name_in_section(key, "env") ? strcmp : strcasecmp)(entries->items[i].key, key) == 0) {
            error_set(reader->error, ERROR_INPUT, "%s is set twice (first at %s)", key,
                      entries->items[i].origin);
            return fail_at(reader, mark);
        }
    }
    Entry *entry =
        entries_append(entries, string_copy(key), reader->source, location(reader, mark));
    if (reader->event.type != YAML_SEQUENCE_START_EVENT)
        return is_null(&reader->event) || read_scalar(reader, &entry->values);
    entry->is_list = true;
    while (advance(reader)) {
        if (reader->event.type == YAML_SEQUENCE_END_EVENT)
            return true;
        if (entry->values.count >= MAX_KEYS)
            return refuse(reader, "the list is too long");
        if (!read_scalar(reader, &entry->values))
            return false;
    }
    return false;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_NESTING
static bool read_mapping(Reader *reader, const char *prefix, int depth) {
    if (depth > MAX_NESTING)
        return refuse(reader, "keys are nested too deeply");
    while (advance(reader)) {
        if (reader->event.type == YAML_MAPPING_END_EVENT)
            return true;
        if (reader->event.type != YAML_SCALAR_EVENT)
            return refuse(reader, "a key must be plain text");
        if (strlen(prefix) + reader->event.data.scalar.length > LONGEST_KEY)
            return refuse(reader, "the key is too long");
        const yaml_mark_t mark = reader->event.start_mark;
        char *key = string_format("%s%s", prefix, (const char *)reader->event.data.scalar.value);
        char *inner = string_format("%s.", key);
        const bool ok = advance(reader) && (reader->event.type == YAML_MAPPING_START_EVENT
                                                ? read_mapping(reader, inner, depth + 1)
                                                : read_value(reader, key, mark));
        free(inner);
        free(key);
        if (!ok)
            return false;
    }
    return false;
}

static bool read_stream(Reader *reader, const char *prefix) {
    bool found = false;
    while (advance(reader)) {
        const yaml_event_type_t type = reader->event.type;
        if (type == YAML_STREAM_END_EVENT)
            return found || fail_input(reader->error, "%s holds no settings", reader->name);
        if (type == YAML_MAPPING_START_EVENT) {
            if (found)
                return refuse(reader, "there is a second YAML document; a file holds one");
            found = true;
            if (!read_mapping(reader, prefix, 0))
                return false;
        } else if (type == YAML_SEQUENCE_START_EVENT || type == YAML_ALIAS_EVENT ||
                   (type == YAML_SCALAR_EVENT && !is_null(&reader->event))) {
            return refuse(reader, "expected lines of `key: value`, with a space after the colon");
        }
    }
    return false;
}

bool entries_add_yaml(Entries *entries, const char *text, const char *name, const char *prefix,
                      Source source, Error *error) {
    Reader reader = {.entries = entries,
                     .first_entry = entries->count,
                     .name = name,
                     .source = source,
                     .error = error};
    REQUIRE(yaml_parser_initialize(&reader.parser));
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)text, strlen(text));
    const bool ok = read_stream(&reader, prefix);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    string_list_free(&reader.anchor_names);
    string_list_free(&reader.anchor_values);
    return ok;
}
