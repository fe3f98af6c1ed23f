// Maps Unicode to one-byte symbols, one for each class of code points that the regexes treat alike.
// PCRE2 matches the symbols, so its Unicode version is irrelevant and a class test is one lookup.
#pragma once

#include "io/tokenizer/pattern.h"

typedef struct {
    uint8_t *symbols;       // indexed by code point; ASCII maps to itself
    uint32_t examples[256]; // a representative code point for each symbol
    int size;
} Alphabet;

// Free the alphabet even after a failure.
bool alphabet_create(Alphabet *alphabet, const Regex *patterns, size_t count, Error *error);
void alphabet_free(Alphabet *alphabet);

// Translates one of the alphabet's regexes into a PCRE2 pattern over symbols. The caller frees it.
char *alphabet_write_pattern(const Alphabet *alphabet, const Regex *pattern);

// Writes one symbol per character, and sets `count`. Returns the number of bytes read, which is
// less than `size` if the text is not valid UTF-8.
size_t alphabet_write_text(const Alphabet *alphabet, const char *text, size_t size,
                           uint8_t *symbols, size_t *count);
