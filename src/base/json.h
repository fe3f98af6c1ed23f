// Helpers for the Jansson JSON library: size limits, and errors that name the file.
#pragma once

#include <jansson.h>

#include "base/util.h"

// Installs an allocator for Jansson that calls memory_ran_out() on failure, because Jansson
// mishandles failed allocations. Its lexer ignores a failure to grow its buffer, loses a string's
// closing quotation mark, and then overflows the heap when it copies that string. Jansson reports
// other failed allocations as invalid JSON.
void json_check_allocations(void);

// Fails if the JSON text holds more than size_limit / 16 values, where `size_limit` is the largest
// file size in bytes that the caller accepts. Call this before parsing. Limiting the size of the
// text alone is not enough, because a parsed value takes up to 70 times as much memory as its text.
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
