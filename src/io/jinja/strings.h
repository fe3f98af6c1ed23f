// The operations of Python's str, on UTF-8 text. Each byte keeps its origin (see jinja.h). A
// position is a byte offset, and an index counts characters.
#pragma once

#include "io/jinja/values.h"

static inline JinjaOrigin str_origin(Value string, size_t at) {
    return string.is_mixed ? (JinjaOrigin)string.bytes[string.origin + at]
                           : (JinjaOrigin)string.origin;
}

void str_reserve(Jinja *j, StringBuilder *builder, size_t more);
void str_append(Jinja *j, StringBuilder *builder, Value string);
void str_append_text(Jinja *j, StringBuilder *builder, const char *text, JinjaOrigin origin);
void str_append_character(Jinja *j, StringBuilder *builder, uint32_t character, JinjaOrigin origin);
Value str_built(StringBuilder builder);

// Returns the character at `*at`, and moves `*at` past it.
uint32_t str_next(Value string, size_t *at);
size_t str_previous(Value string, size_t at); // the start of the character before `at`

// Returns the position of the character at `index`, or the string's size if there is none.
size_t str_position(Jinja *j, Value string, size_t index);

// These return the position of the first or the last occurrence, or -1.
int64_t str_find(Jinja *j, Value string, Value wanted, size_t from);
int64_t str_find_last(Jinja *j, Value string, Value wanted);

// `characters` is a string of the characters to remove. If it is none or undefined, white space is
// removed.
typedef enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 } StripSides;
Value str_strip(Jinja *j, Value string, Value characters, StripSides sides);

// `limit` is the most splits or replacements to make, or negative for no limit. If `separator` is
// none or undefined, the string is split at runs of white space.
Value str_split(Jinja *j, Value string, Value separator, int64_t limit, bool from_right);
Value str_split_lines(Jinja *j, Value string, bool keeps_ends);
Value str_replace(Jinja *j, Value string, Value old, Value new, int64_t limit);

// Escapes the characters that are special in HTML, and marks the result as markup (Python's Markup
// class). A string that is already markup is returned unchanged.
Value str_escape(Jinja *j, Value string);

typedef enum { CASE_LOWER, CASE_UPPER, CASE_CAPITALIZED, CASE_TITLE } LetterCase;
Value str_in_case(Jinja *j, Value string, LetterCase letter_case);
bool str_has_case(Jinja *j, Value string, LetterCase lower_or_upper); // islower() and isupper()
