// A pattern in Oniguruma's syntax, taken apart into its structure and its sets of characters. What
// PCRE2 might understand differently is refused.
#pragma once

#include "io/tokenizer/character_set.h"

enum { SET_MARK = '@' };

typedef struct {
    char *source;
    char *skeleton; // in PCRE2's syntax, with a SET_MARK for each set in turn
    CharacterSet *sets;
    size_t set_count;
} Regex;

// Free it whether or not this succeeds.
bool pattern_parse(Regex *pattern, const char *source, Error *error);
void pattern_free(Regex *pattern);
