// Parses a pre-tokenizer regex, which has Oniguruma's syntax, into a skeleton and character sets.
// Syntax that PCRE2 might interpret differently is refused.
#pragma once

#include "io/tokenizer/character_set.h"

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
