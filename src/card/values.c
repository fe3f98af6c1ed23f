#include "card/values.h"

#include <ftw.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

const char *text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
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
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    REQUIRE(vasprintf(&text, format, arguments) >= 0);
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
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(6));
    REQUIRE(text);
    return text;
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

char *card_file_read(const char *folder, const char *name, Error *error) {
    const int64_t limit = strstr(name, ".jsonl") ? LARGEST_EVIDENCE : LARGEST_CARD_FILE;
    char *path = string_format("%s/%s", folder, name), *text = text_read(path, limit, error);
    free(path);
    if (!text)
        return NULL;
    char *end = text;
    for (const char *c = text; *c; c++) {
        if (c[0] != '\r' || c[1] != '\n')
            *end++ = *c;
    }
    *end = '\0';
    return text;
}

bool card_file_write(const char *folder, const char *name, const char *text, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    const bool ok = file_replace(path, text, error);
    free(path);
    return ok;
}

json_t *card_json_read(const char *folder, const char *name, Error *error) {
    char *path = string_format("%s/%s", folder, name);
    json_t *object = json_object_read(path, LARGEST_CARD_FILE, error);
    free(path);
    return object;
}

bool card_json_write(const char *folder, const char *name, const json_t *object, Error *error) {
    char *json = json_dumps(object, JSON_INDENT(1)), *text = string_format("%s\n", json);
    const bool ok = card_file_write(folder, name, text, error);
    free(text);
    free(json);
    return ok;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)remove(path);
    return 0;
}

void tree_remove(const char *folder, const char *name) {
    char *path = string_format("%s%s%s", folder, *name ? "/" : "", name);
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    free(path);
}
