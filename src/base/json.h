// Helpers for the Jansson JSON library: size limits, and errors that name the file.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Makes Jansson's failed allocations call memory_ran_out(). Otherwise Jansson's lexer ignores a
// failure to grow its buffer, loses a string's closing quotation mark, and overflows the heap when
// it copies that string. Jansson reports other failed allocations as invalid JSON.
void json_check_allocations(void);

// A parsed value takes up to 70 times the memory of its text. So this counts the values before
// parsing, and fails if there are more than size_limit / 16.
bool json_check_size(const char *text, size_t size, int64_t size_limit, Error *error);

// These return a new reference to a JSON object, or NULL. `name` is for error messages.
json_t *json_object_parse(const char *text, const char *name, int64_t size_limit, Error *error);
json_t *json_object_read(const char *path, int64_t size_limit, Error *error);
json_t *json_object_read_in(const char *folder, const char *name, int64_t size_limit, Error *error);

// These return NULL or 0 if `object` is NULL, or if the key is missing or has another type.
const char *json_get_string(const json_t *object, const char *key);
int64_t json_get_integer(const json_t *object, const char *key);
double json_get_number(const json_t *object, const char *key);
bool json_string_is(const json_t *object, const char *key, const char *value);
void json_put_integer(json_t *object, const char *key, int64_t value);

// Returns a new array. The strings must be UTF-8.
json_t *json_from_strings(const StringList *strings);

// Returns a new string, with U+FFFD in place of each byte that is not valid UTF-8.
json_t *json_from_bytes(const char *bytes, size_t size);
