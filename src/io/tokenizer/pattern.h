// Parses a pre-tokenizer's regex. Such regexes are written for Oniguruma, the regex library that
// Hugging Face tokenizers uses, but Moxie runs them with PCRE2. The parser separates a regex into
// its character sets and its remaining structure, and refuses syntax that the two libraries might
// interpret differently.
#pragma once

#include "base/util.h"

// A set of Unicode code points, stored as an inversion list: the sorted code points at which
// membership changes. The members are [edges[0], edges[1]), [edges[2], edges[3]) and so on. If
// `count` is odd, the last range has no upper bound. A zeroed struct is the empty set.
typedef struct {
    uint32_t *edges;
    size_t count;
} CharacterSet;

bool character_set_has(const CharacterSet *set, uint32_t character);

// Returns the next code point after `character` where membership changes, or CODE_POINT_END.
uint32_t character_set_next_edge(const CharacterSet *set, uint32_t character);

enum { SET_MARK = '@' };

// A parsed regex. Everything in it that matches one character, whether a literal, an escape or a
// class in brackets, becomes one element of `sets`, in order of appearance.
typedef struct {
    char *source;
    char *skeleton; // the regex in PCRE2's syntax, with SET_MARK in place of each set
    CharacterSet *sets;
    size_t set_count;
} Regex;

// Call pattern_free() afterward, whether or not this succeeds.
bool pattern_parse(Regex *pattern, const char *source, Error *error);
void pattern_free(Regex *pattern);
