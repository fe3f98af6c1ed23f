// A card and its evidence are JSON values. These read them whatever an editor has done to them.
#pragma once

#include "base/json.h"
#include "base/text.h"

// "" and NaN where the key is missing or of another type.
const char *text_in(const json_t *object, const char *key);
double number_in(const json_t *object, const char *key);

// To six digits, or null if it is not finite.
void put_figure(json_t *object, const char *key, double value);

// Bytes that are not UTF-8 become U+FFFD.
void put_text(json_t *object, const char *key, const char *text);
void append_text(json_t *array, const char *format, ...) PRINTF_LIKE(2);

bool array_has(const json_t *array, const json_t *value);

// A string as it is, a list with semicolons, and all else as JSON. The caller frees it.
char *value_text(const json_t *value);
