#include "io/data/turns.h"

#include <string.h>

#include "base/json.h"
#include "base/text.h"
#include "io/chat/keys.h"

static json_t *parse_string(const json_t *string, const char *name, Error *error) {
    const char *text = json_string_value(string);
    const size_t size = json_string_length(string);
    if (!json_check_size(text, size, 128 << 20, error))
        return NULL;
    json_error_t problem;
    json_t *value = json_loadb(text, size, JSON_ALLOW_NUL | JSON_DECODE_ANY, &problem);
    if (!value && (starts_with(text, "[{'") || starts_with(text, "[['") || starts_with(text, "{'")))
        error_set(error, ERROR_INPUT,
                  "`%s` is a string of Python, not JSON; write the column with json.dumps()", name);
    else if (!value)
        error_set(error, ERROR_INPUT, "`%s` is a string, but not JSON: %s", name, problem.text);
    return value;
}

bool decode_json_string(json_t *object, const char *key, Error *error) {
    const json_t *string = json_object_get(object, key);
    if (!json_is_string(string))
        return true;
    json_t *value = json_string_length(string) ? parse_string(string, key, error) : json_null();
    return value && json_object_set_new(object, key, value) == 0;
}

// Parses each item of the list that is a JSON object in a string. Some datasets store items that
// way, because Arrow requires all items of a list to have one type.
static void decode_items(json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *item = json_array_get(list, i);
        json_t *value = json_is_string(item) ? parse_string(item, "", &(Error){0}) : NULL;
        if (json_is_object(value))
            json_array_set(list, i, value);
        json_decref(value);
    }
}

void rename_key(json_t *object, const char *from, const char *to) {
    json_t *value = json_object_get(object, from);
    if (!value || json_is_null(value) || strcmp(from, to) == 0 ||
        !value_is_empty(json_object_get(object, to)))
        return;
    json_object_set(object, to, value);
    json_object_del(object, from);
}

static void wrap_functions(json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *item = json_array_get(list, i);
        if (json_object_get(item, "name") && !json_object_get(item, "type"))
            json_array_set_new(list, i,
                               json_pack("{s:s, s:O}", "type", "function", "function", item));
    }
}

// Moves the function call, or list of calls, from `message[key]` to the message's `tool_calls`.
static bool move_calls(json_t *message, const char *key, Error *error) {
    if (value_is_empty(json_object_get(message, key)) ||
        !value_is_empty(json_object_get(message, "tool_calls")))
        return true;
    if (!decode_json_string(message, key, error))
        return false;
    json_t *calls = json_object_get(message, key);
    calls = json_is_array(calls) ? json_incref(calls) : json_pack("[O]", calls);
    wrap_functions(calls);
    json_object_set_new(message, "tool_calls", calls);
    json_object_del(message, key);
    return true;
}

static void convert_role(json_t *message, const char *role) {
    static const struct {
        const char *role, *const names[8];
    } ROLES[] = {
        {"user", {"human"}},
        {"assistant", {"gpt", "chatgpt", "bing", "bard", "model", "function_call"}},
        {"tool", {"observation", "function", "function_response", "ipython"}},
    };
    for (size_t i = 0; i < COUNT_OF(ROLES); i++) {
        if (text_is_among_any_case(role, ROLES[i].names)) {
            json_object_set_new(message, "role", json_string(ROLES[i].role));
            return;
        }
    }
}

static bool convert_message(json_t *message, bool *is_sharegpt, Error *error) {
    if (json_get_string(message, "from") && !json_get_string(message, "role")) {
        *is_sharegpt = true;
        rename_key(message, "from", "role");
        rename_key(message, "value", "content");
    }
    const char *role = json_get_string(message, "role");
    if (!role)
        return true;
    if (!decode_json_string(message, "tool_calls", error) ||
        !move_calls(message, strcmp(role, "function_call") == 0 ? "content" : "function_call",
                    error))
        return false;
    decode_items(json_object_get(message, "tool_calls"));
    convert_role(message, role);
    size_t i;
    json_t *part;
    json_array_foreach (json_object_get(message, "content"), i, part) // OpenAI's Responses API
        if (json_string_is(part, "type", "input_text") ||
            json_string_is(part, "type", "output_text"))
            json_object_set_new(part, "type", json_string("text"));
    return true;
}

bool turns_convert(json_t *messages, bool *is_sharegpt, Error *error) {
    decode_items(messages);
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!convert_message(json_array_get(messages, i), is_sharegpt, error))
            return fail_with_context(error, "message %zu", i + 1);
    return true;
}

bool tools_convert(json_t *row, bool wraps, Error *error) {
    // Unless it must be wrapped here, a `tools` string is left for chat_normalize() to parse. That
    // function removes the nulls that Arrow adds to a list of tools, but keeps those that were
    // written in a string.
    if (wraps && !decode_json_string(row, "tools", error))
        return false;
    decode_items(json_object_get(row, "tools"));
    if (wraps)
        wrap_functions(json_object_get(row, "tools"));
    return true;
}
