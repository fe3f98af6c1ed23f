#include "base/json.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "base/utf8.h"

enum { BYTES_PER_VALUE = 16 };

static void *allocate_for_jansson(size_t size) {
    return allocated(malloc(size));
}

void json_check_allocations(void) {
    json_set_alloc_funcs(allocate_for_jansson, free);
}

bool json_check_size(const char *text, size_t size, int64_t size_limit, Error *error) {
    const int64_t max_values = size_limit / BYTES_PER_VALUE;
    int64_t values = 0;
    // This estimates the number of values by counting the commas and opening brackets outside
    // strings. A text of at most `max_values` bytes cannot exceed the limit, so it is not scanned.
    for (size_t i = 0; (int64_t)size > max_values && values <= max_values && i < size; i++) {
        values += text[i] == ',' || text[i] == '[' || text[i] == '{';
        if (text[i] == '"') {
            for (i++; i < size && text[i] != '"'; i++)
                i += text[i] == '\\';
        }
    }
    return values <= max_values ||
           fail_input(error, "it has over %s values, too many for this kind of file",
                      format_grouped(max_values).text);
}

json_t *json_object_parse(const char *text, const char *name, int64_t size_limit, Error *error) {
    if (!json_check_size(text, strlen(text), size_limit, error)) {
        error_prefix(error, "%s", name);
        return NULL;
    }
    json_error_t problem;
    json_t *root = json_loads(text, JSON_REJECT_DUPLICATES, &problem);
    if (json_is_object(root))
        return root;
    if (root)
        error_set(error, ERROR_INPUT, "%s: expected a JSON object, in braces", name);
    else
        error_set(error, ERROR_INPUT, "%s:%d: invalid JSON: %s", name, problem.line, problem.text);
    json_decref(root);
    return NULL;
}

json_t *json_object_read(const char *path, int64_t size_limit, Error *error) {
    char *text = text_read(path, size_limit, error);
    json_t *root = text ? json_object_parse(text, path, size_limit, error) : NULL;
    free(text);
    return root;
}

json_t *json_object_read_in(const char *folder, const char *name, int64_t size_limit,
                            Error *error) {
    char *path = string_format("%s/%s", folder, name);
    json_t *root = json_object_read(path, size_limit, error);
    free(path);
    return root;
}

const char *json_get_string(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

bool json_string_is(const json_t *object, const char *key, const char *value) {
    const char *text = json_get_string(object, key);
    return text && strcmp(text, value) == 0;
}

int64_t json_get_integer(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

double json_get_number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

void json_put_integer(json_t *object, const char *key, int64_t value) {
    json_object_set_new(object, key, json_integer(value));
}

json_t *json_from_strings(const StringList *strings) {
    json_t *array = json_array();
    for (size_t i = 0; i < strings->count; i++)
        json_array_append_new(array, json_string(strings->items[i]));
    return array;
}

json_t *json_from_bytes(const char *bytes, size_t size) {
    static const char REPLACEMENT[3] = "\xEF\xBF\xBD";
    char *text = allocate(size + 1, sizeof REPLACEMENT), *end = text;
    for (size_t at = 0; at < size;) {
        uint32_t character;
        const size_t length = utf8_read(bytes + at, size - at, &character);
        end = length ? mempcpy(end, bytes + at, length)
                     : mempcpy(end, REPLACEMENT, sizeof REPLACEMENT);
        at += length ? length : 1;
    }
    json_t *string = json_stringn(text, (size_t)(end - text));
    free(text);
    return string;
}
