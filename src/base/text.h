// String helpers, and the parsing and formatting of numbers with units.
#pragma once

#include "base/bytes.h"

// Returns "UTF-16LE" or "UTF-16BE" if the bytes start with that byte-order mark, or else NULL.
const char *utf16_by_mark(const char *bytes, size_t size);

// Converts `input` from `encoding` to UTF-8, appends the result to `text`, and removes the
// converted bytes from `input`. Unless `is_last` is set, an incomplete last character stays for the
// next call. Returns NULL on success, or an error message to print after the file's name.
const char *utf16_convert(const char *encoding, Bytes *input, bool is_last, Bytes *text);

// Converts a file's bytes to UTF-8 without a byte-order mark. The input is read as UTF-16 if it
// starts with a UTF-16 byte-order mark. Otherwise it is assumed to be UTF-8, and is not validated.
// Takes ownership of `bytes`, which must be NUL-terminated. Returns NULL if the text contains a NUL
// character or is invalid UTF-16.
char *text_from_bytes(char *bytes, size_t size);
const char *skip_byte_order_mark(const char *text);

bool text_is_utf8(const char *text);

// Whether `text` is exactly `length` lower-case hexadecimal digits.
bool text_is_hexadecimal(const char *text, size_t length);

bool text_is_among(const char *text, const char *const *words); // the list ends with NULL
bool text_is_among_any_case(const char *text, const char *const *words);
bool starts_with(const char *text, const char *start);
bool ends_with(const char *text, const char *end);
bool starts_with_any_case(const char *text, const char *start);

// These parse a finite number. They accept forms such as 1000, 1_000, 1e3 and 1000.0, with optional
// spaces before and after.
bool text_to_real(const char *text, double *value);
bool text_to_integer(const char *text, int64_t *value);

// Parses a hash of 16 hexadecimal digits, as written by format_hash(). Fails if `text` is NULL.
bool text_to_hash(const char *text, uint64_t *hash);

// These parse a number with an optional unit in any letter case: 50B (billion) or 1.5M for a count,
// and 24GiB, 24G or 80GB for bytes. For bytes, G and GiB mean 2^30, and GB means 10^9.
bool text_to_count(const char *text, int64_t *value);
bool text_to_bytes(const char *text, int64_t *value);

// A string that is returned by value, so `format_bytes(n).text` can be a printf argument.
typedef struct {
    char text[40];
} ShortText;

ShortText format_real(double value); // the fewest digits that read back exactly
ShortText format_hash(uint64_t hash);
ShortText format_bytes(double bytes);
ShortText format_count(double count);
ShortText format_grouped(int64_t count); // 1,234,567
ShortText format_duration(double seconds);

// Finds a "did you mean" suggestion. Set `typed` to the user's word, call closest_match_add() for
// each valid word, and then read `best`.
typedef struct {
    const char *typed;
    const char *best; // NULL while nothing is close
    size_t distance;
} ClosestMatch;

void closest_match_add(ClosestMatch *nearest, const char *candidate);
