// Parses a pre-tokenizer regex, which has Oniguruma's syntax, into its structure and character
// sets. Syntax that PCRE2 might interpret differently is refused.
#pragma once

#include "base/util.h"

// A set of Unicode code points, stored as an inversion list. A zeroed struct is the empty set.
typedef struct {
    uint32_t *edges; // ascending; ranges of members start at even indices and end at odd ones
    size_t count;
} CharacterSet;

// Returns the code points whose label in `table` (see unicode_tables.h) starts with `label`.
CharacterSet characters_labeled(const char *table, const char *label);

bool character_set_has(const CharacterSet *set, uint32_t character);

// Returns the next code point after `character` where membership changes, or CODE_POINT_END.
uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character);

enum { SET_MARK = '@' };

typedef struct {
    char *source;
    char *skeleton; // the regex in PCRE2's syntax, with SET_MARK in place of each set
    CharacterSet *sets;
    size_t set_count;
} Regex;

// Free the regex even after a failure.
bool pattern_parse(Regex *pattern, const char *source, Error *error);
void pattern_free(Regex *pattern);
