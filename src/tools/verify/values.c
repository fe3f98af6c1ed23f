#include "tools/verify/values.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *text_in(const json_t *object, const char *key) {
    const char *text = json_get_string(object, key);
    return text ? text : "";
}

double number_in(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : (double)NAN;
}

void put_figure(json_t *object, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.6g", value);
    json_object_set_new(object, key,
                        isfinite(value) ? json_real(strtod(digits, NULL)) : json_null());
}

void put_text(json_t *object, const char *key, const char *text) {
    json_object_set_new(object, key, json_from_bytes(text, strlen(text)));
}

void append_text(json_t *array, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = string_vformat(format, arguments);
    va_end(arguments);
    json_array_append_new(array, json_from_bytes(text, strlen(text)));
    free(text);
}

bool array_has(const json_t *array, const json_t *value) {
    for (size_t i = 0; i < json_array_size(array); i++) {
        if (json_equal(json_array_get(array, i), value))
            return true;
    }
    return false;
}

static char *item_text(const json_t *value) {
    if (json_is_real(value))
        return string_copy(format_real(json_real_value(value)).text);
    if (!value || json_is_string(value))
        return string_copy(value ? json_string_value(value) : "null");
    return allocated(json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(6)));
}

char *value_text(const json_t *value) {
    if (!json_array_size(value))
        return item_text(value);
    StringList items = {0};
    for (size_t i = 0; i < json_array_size(value); i++)
        string_list_take(&items, item_text(json_array_get(value, i)));
    char *text = string_list_join(&items, "; ");
    string_list_free(&items);
    return text;
}
