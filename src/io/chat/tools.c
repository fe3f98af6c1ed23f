#include "io/chat/tools.h"

#include "io/chat/messages.h"
#include "io/tokenizer/internal.h"

// In a JSON Schema these hold instances, in which a null means null.
static bool holds_instances(const char *keyword) {
    return strcmp(keyword, "default") == 0 || strcmp(keyword, "const") == 0 ||
           strcmp(keyword, "enum") == 0 || strcmp(keyword, "examples") == 0;
}

// `has_names` if the keys are those of parameters, and not the schema's keywords.
// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void drop_from_schema(json_t *schema, bool has_names) {
    for (size_t i = 0; i < json_array_size(schema); i++)
        drop_from_schema(json_array_get(schema, i), false);
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(schema, next, key, value) {
        const bool may_be_null = strcmp(key, "default") == 0 || strcmp(key, "const") == 0;
        if (json_is_null(value) && (has_names || !may_be_null))
            json_object_del(schema, key);
        else if (has_names || !holds_instances(key))
            drop_from_schema(value, !has_names && strcmp(key, "properties") == 0);
    }
}

const json_t *tools_drop_padding(json_t *line) {
    json_t *tools = json_object_get(line, "tools");
    if (!json_is_string(tools)) {
        drop_from_schema(tools, false);
        return tools;
    }
    json_t *list =
        json_loadb(json_string_value(tools), json_string_length(tools), JSON_ALLOW_NUL, NULL);
    if (list) // otherwise chat_read() says what is wrong
        json_object_set_new(line, "tools", list);
    return list;
}

static bool allows_null(const json_t *schema) {
    const json_t *type = json_object_get(schema, "type");
    bool allows = !type || json_says(schema, "type", "null") ||
                  json_is_true(json_object_get(schema, "nullable"));
    for (size_t i = 0; i < json_array_size(type); i++) {
        const char *name = json_string_value(json_array_get(type, i));
        allows |= name && strcmp(name, "null") == 0;
    }
    return allows;
}

// NOLINTNEXTLINE(misc-no-recursion): Jansson bounds the nesting
static void drop_from_arguments(json_t *arguments, const json_t *schema, bool is_closed) {
    for (size_t i = 0; i < json_array_size(arguments); i++)
        drop_from_arguments(json_array_get(arguments, i), json_object_get(schema, "items"), false);
    const json_t *properties = json_object_get(schema, "properties");
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(arguments, next, key, value) {
        const json_t *declared = json_object_get(properties, key);
        if (json_is_null(value) && (declared ? !allows_null(declared) : properties || is_closed))
            json_object_del(arguments, key);
        else
            drop_from_arguments(value, declared, false);
    }
}

void calls_drop_padding(json_t *calls, const json_t *tools) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = (json_t *)function_of(json_array_get(calls, i));
        if (json_says(call, "arguments", "")) // as servers log a call that has none
            json_object_set_new(call, "arguments", json_object());
        for (size_t t = 0; t < json_array_size(tools); t++) {
            const json_t *tool = function_of(json_array_get(tools, t));
            if (json_equal(json_object_get(tool, "name"), json_object_get(call, "name")))
                drop_from_arguments(json_object_get(call, "arguments"),
                                    json_object_get(tool, "parameters"), true);
        }
    }
}
