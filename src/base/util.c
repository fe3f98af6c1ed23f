#include "base/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

void *allocated(void *memory) {
    if (!memory)
        memory_ran_out();
    return memory;
}

void *allocate(size_t count, size_t size) {
    return allocated(calloc(count ? count : 1, size));
}

void *reallocate(void *memory, size_t count, size_t size) {
    return allocated(reallocarray(memory, count ? count : 1, size));
}

void *grow(void *items, size_t count, size_t size) {
    // count & (count - 1) is 0 only if `count` is 0 or a power of two, which is when the array is
    // full.
    return count & (count - 1) ? items : reallocate(items, 2 * count, size);
}

char *string_copy(const char *text) {
    return string_format("%s", text);
}

char *string_vformat(const char *format, va_list arguments) {
    char *text;
    REQUIRE(vasprintf(&text, format, arguments) >= 0);
    return text;
}

char *string_format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = string_vformat(format, arguments);
    va_end(arguments);
    return text;
}

void string_list_take(StringList *list, char *item) {
    list->items = grow(list->items, list->count, sizeof *list->items);
    list->items[list->count++] = item;
}

void string_list_add(StringList *list, const char *item) {
    string_list_take(list, string_copy(item));
}

void string_list_extend(StringList *list, const StringList *more) {
    for (size_t i = 0; i < more->count; i++)
        string_list_add(list, more->items[i]);
}

bool string_list_has(const StringList *list, const char *item) {
    for (size_t i = 0; i < list->count; i++) {
        if (strcmp(list->items[i], item) == 0)
            return true;
    }
    return false;
}

char *string_list_join(const StringList *list, const char *separator) {
    size_t size = 1;
    for (size_t i = 0; i < list->count; i++)
        size += strlen(separator) + strlen(list->items[i]);
    char *text = allocate(size, 1), *end = text;
    for (size_t i = 0; i < list->count; i++)
        end = stpcpy(stpcpy(end, i ? separator : ""), list->items[i]);
    return text;
}

void string_list_free(StringList *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (StringList){0};
}
