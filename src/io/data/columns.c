#include "io/data/columns.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"
#include "io/chat/keys.h"

const char *const MESSAGES_COLUMNS[] = {"messages", "conversations", "conversation", NULL};
const char *const PROMPT_COLUMNS[] = {"prompt",  "instruction", "question", "query",
                                      "problem", "inputs",      NULL};
const char *const COMPLETION_COLUMNS[] = {"completion", "output",  "response", "answer",
                                          "solution",   "targets", NULL};
const char *const INPUT_COLUMNS[] = {"input", "context", NULL};
const char *const SYSTEM_COLUMNS[] = {"system", "system_prompt", NULL};

static const char *const PARTS[] = {"text",   "messages", "prompt", "input",     "completion",
                                    "system", "history",  "tools",  "reasoning", NULL};

static char *trimmed_copy(const char *start, const char *end) {
    start += strspn(start, " ");
    while (end > start && end[-1] == ' ')
        end--;
    return allocated(strndup(start, end > start ? (size_t)(end - start) : 0));
}

static bool parse_pair(const char *start, const char *end, StringList *parts, StringList *columns,
                       Error *error) {
    const char *colon = memchr(start, ':', (size_t)(end - start));
    string_list_take(parts, trimmed_copy(start, colon ? colon : end));
    string_list_take(columns, trimmed_copy(colon ? colon + 1 : end, end));
    return (text_is_among(parts->items[parts->count - 1], PARTS) &&
            *columns->items[columns->count - 1]) ||
           fail_input(
               error,
               "data.columns: '%.*s' is not PART:COLUMN, as in prompt:question; PART is "
               "text, messages, prompt, input, completion, reasoning, system, history or tools",
               (int)(end - start), start);
}

bool columns_parse(const DataSettings *data, StringList *parts, StringList *columns, Error *error) {
    *parts = *columns = (StringList){0};
    for (size_t i = 0; i < data->columns.count; i++) {
        for (const char *at = data->columns.items[i], *end; *at; at = end + (*end == ',')) {
            end = at + strcspn(at, ",");
            if (!parse_pair(at, end, parts, columns, error))
                return false;
        }
    }
    return !(data->field && string_list_has(parts, "text")) ||
           fail_input(error,
                      "data.field and data.columns both name the text; set only one of them");
}

json_t *join_texts(const json_t *first, const char *separator, const json_t *second) {
    Bytes text = {0};
    bytes_reserve(&text, 0);
    bytes_append(&text, json_string_value(first), json_string_length(first));
    if (text.size && json_string_length(second))
        bytes_append(&text, separator, strlen(separator));
    bytes_append(&text, json_string_value(second), json_string_length(second));
    json_t *joined = json_stringn_nocheck(text.data, text.size);
    bytes_free(&text);
    return joined;
}

void column_number_to_text(json_t *row, const char *column) {
    const json_t *value = json_object_get(row, column);
    if (json_is_integer(value))
        json_object_set_new(row, column,
                            json_sprintf("%lld", (long long)json_integer_value(value)));
}

// Adds the row's column, if it has one, to `values[part]`.
static bool collect(json_t *values, const char *part, json_t *row, const char *column,
                    Error *error) {
    column_number_to_text(row, column);
    json_t *value = json_object_get(row, column), *before = json_object_get(values, part);
    if (!value || (before && json_is_null(value)))
        return true;
    if (!before || json_is_null(before))
        json_object_set(values, part, value);
    else if (json_is_string(before) && json_is_string(value))
        json_object_set_new(values, part, join_texts(before, "\n\n", value));
    else
        return fail_input(error, "data.columns joins `%s` to another column, so both must be text",
                          column);
    return true;
}

bool columns_apply(const DataSettings *data, json_t *row, StringList *named, Error *error) {
    if (!data->columns.count)
        return true;
    StringList parts, columns;
    json_t *values = json_object(), *value;
    bool ok = columns_parse(data, &parts, &columns, error);
    for (size_t i = 0; ok && i < parts.count; i++)
        ok = collect(values, parts.items[i], row, columns.items[i], error);
    for (size_t i = 0; ok && i < columns.count; i++)
        json_object_del(row, columns.items[i]);
    const char *part;
    json_object_foreach (values, part, value) {
        ok = ok && (value_is_empty(json_object_get(row, part)) || strcmp(part, "text") == 0 ||
                    refuse_key(part, "is replaced by the column that data.columns names",
                               &data->ignore_keys, error));
        json_object_set(row, part, value);
        string_list_add(named, part);
    }
    json_decref(values);
    string_list_free(&parts);
    string_list_free(&columns);
    return ok;
}

// Returns the common name that `key` spells in any letter case, or NULL.
static const char *common_name(const char *key) {
    static const char *const PREFERENCES[] = {"chosen", "rejected", "label", NULL};
    static const char *const *const LISTS[] = {
        PARTS,         MESSAGES_COLUMNS, PROMPT_COLUMNS, COMPLETION_COLUMNS,
        INPUT_COLUMNS, SYSTEM_COLUMNS,   PREFERENCES};
    for (size_t i = 0; i < COUNT_OF(LISTS); i++)
        for (const char *const *name = LISTS[i]; *name; name++)
            if (strcasecmp(key, *name) == 0)
                return *name;
    return NULL;
}

void columns_lower_case(json_t *row) {
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(row, next, key, value) {
        const char *name = isupper((unsigned char)*key) ? common_name(key) : NULL;
        if (name && !json_object_get(row, name)) {
            json_object_set(row, name, value);
            json_object_del(row, key);
        }
    }
}

bool columns_check_not_null(const json_t *row, Error *error) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value) {
        if (json_is_null(value) &&
            (text_is_among(key, MESSAGES_COLUMNS) || text_is_among(key, PROMPT_COLUMNS) ||
             text_is_among(key, COMPLETION_COLUMNS)))
            return fail_input(error, "`%s` is null; remove the row, or give it a value", key);
    }
    return true;
}

static bool holds_messages(const json_t *value) {
    const json_t *first = json_array_get(value, 0);
    const char *text = json_string_value(value);
    return json_object_get(first, "role") || json_object_get(first, "from") ||
           (text && *text == '[' && (strstr(text, "\"role\"") || strstr(text, "\"from\"")));
}

// Returns the first text column that has one of the names or, if `names` is NULL, that is neither
// metadata nor `taken`.
static const char *text_column(const json_t *row, const char *const *names, const char *taken) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value) {
        if (json_is_string(value) && key != taken &&
            (names ? text_is_among(key, names) : !key_is_metadata(key)))
            return key;
    }
    return NULL;
}

static char *suggest_setting(const json_t *row) {
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value)
        if (holds_messages(value))
            return string_format("data.columns=messages:%.80s", key);
    const char *prompt = text_column(row, PROMPT_COLUMNS, NULL),
               *completion = text_column(row, COMPLETION_COLUMNS, NULL);
    prompt = prompt ? prompt : text_column(row, NULL, completion);
    completion = completion ? completion : text_column(row, NULL, prompt);
    if (prompt && completion)
        return string_format("data.columns=prompt:%.80s,completion:%.80s", prompt, completion);
    return string_format("data.field=%.80s", prompt ? prompt : completion ? completion : "NAME");
}

bool fail_unknown_columns(const json_t *row, const char *field, Error *error) {
    if (!columns_check_not_null(row, error))
        return false;
    if (json_object_get(row, "Unnamed: 1"))
        return fail_input(error, "its columns have no names; the table's first row must name them, "
                                 "so remove any title above that row");
    if (json_object_get(row, "role") && json_object_get(row, "content"))
        return fail_input(error,
                          "this is one message, but a row is a whole conversation, as in "
                          "{\"messages\": [...]}; data.field=content reads it as a document");
    StringList keys = {0};
    const char *key;
    const json_t *value;
    json_object_foreach ((json_t *)row, key, value)
        string_list_add(&keys, key);
    char *listed = string_list_join(&keys, ", "), *setting = suggest_setting(row);
    const char *quote = strpbrk(setting, " ()<>#$&*?;|") ? "'" : "";
    error_set(
        error, ERROR_INPUT,
        "there is no \"%s\" among its keys (%.300s), and they are not those of a known kind of "
        "conversation; say what they hold with a setting such as %s%s%s. data.field names the "
        "key of a document's text, and data.format=text reads the file as plain text",
        field, listed, quote, setting, quote);
    free(setting);
    free(listed);
    string_list_free(&keys);
    return false;
}
