#include "tools/plan/sweep.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

static bool add_value(Sweep *sweep, char *value, Error *error) {
    string_list_take(&sweep->values, value);
    return sweep->values.count <= MAX_SWEPT_VALUES ||
           fail_input(error, "a sweep may have at most %d values", MAX_SWEPT_VALUES);
}

// Adds the values of a range such as 4..17, 0..64+8 or 1024..8192x2. This overwrites `text`.
static bool add_range(Sweep *sweep, char *text, Error *error) {
    char *end = strstr(text, ".."), *stride = strpbrk(end, "+xX*");
    const bool multiplies = stride && *stride != '+';
    *end = '\0';
    if (stride)
        *stride++ = '\0';
    int64_t value, last, step = 1;
    if (!text_to_integer(text, &value) || !text_to_integer(end + 2, &last) ||
        (stride && !text_to_integer(stride, &step)))
        return fail_input(error,
                          "a range must use whole numbers, as in 4..17, 0..64+8 or 1024..8192x2");
    if (value > last || value < multiplies || step < 1 + multiplies)
        return fail_input(error, "a range must increase from its first value to its last");
    while (add_value(sweep, string_format("%lld", (long long)value), error)) {
        if (multiplies ? value > last / step : value > last - step)
            return true;
        value = multiplies ? value * step : value + step;
    }
    return false;
}

bool sweep_parse(Sweep *sweep, const char *text, Error *error) {
    const char *equals = strchr(text, '=');
    *sweep = (Sweep){0};
    if (!equals || equals == text || !equals[1])
        return fail_input(
            error, "expected KEY=VALUES, such as model.num_hidden_layers=4..17, not '%s'", text);
    sweep->key = string_format("%.*s", (int)(equals - text), text);
    const size_t length = strlen(equals + 1);
    const int bracketed = equals[1] == '[' && equals[length] == ']';
    char *copy = string_format("%.*s", (int)length - 2 * bracketed, equals + 1 + bracketed),
         *rest = copy;
    bool ok = true;
    for (char *item; ok && (item = strsep(&rest, ","));) {
        item += strspn(item, " ");
        if (!*item)
            ok = fail_input(error, "a value in the list is empty");
        else if (isdigit((unsigned char)*item) && strstr(item, "..") && !strchr(item, '/'))
            ok = add_range(sweep, item, error);
        else
            ok = add_value(sweep, string_copy(item), error);
    }
    free(copy);
    return ok;
}

void sweep_free(Sweep *sweep) {
    free(sweep->key);
    string_list_free(&sweep->values);
}
