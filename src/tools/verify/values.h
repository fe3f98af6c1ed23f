// Reads and writes the JSON values of a card, any of which may be missing or of the wrong type.
#pragma once

#include "base/json.h"
#include "base/text.h"

// These return "" and NaN if the key is missing or has another type.
const char *text_in(const json_t *object, const char *key);
double number_in(const json_t *object, const char *key);

// Stores the value with six significant digits, or as null if it is not finite.
void put_figure(json_t *object, const char *key, double value);

// Bytes that are not UTF-8 become U+FFFD.
void put_text(json_t *object, const char *key, const char *text);
void append_text(json_t *array, const char *format, ...) PRINTF_LIKE(2);

bool array_has(const json_t *array, const json_t *value);

// Returns a string unquoted, a list joined by semicolons, and any other value as JSON. The caller
// frees the text.
char *value_text(const json_t *value);
