// One byte for each kind of character that some patterns can tell apart. PCRE2 matches text in this
// alphabet: so its own Unicode tables do not matter, and each class is one look-up.
#pragma once

#include "io/tokenizer/pattern.h"

typedef struct {
    uint8_t *symbols;       // for each code point; ASCII stands for itself
    uint32_t examples[256]; // a code point for each letter
    int size;
} Alphabet;

// Free it whether or not this succeeds.
bool alphabet_create(Alphabet *alphabet, const Regex *patterns, size_t count, Error *error);
void alphabet_free(Alphabet *alphabet);

// One of those patterns, for PCRE2. The caller frees it.
char *alphabet_write_pattern(const Alphabet *alphabet, const Regex *pattern);

// Writes a letter for each character, and counts them. Returns how many bytes it read, which is
// fewer than `size` if it met one that is not UTF-8.
size_t alphabet_write_text(const Alphabet *alphabet, const char *text, size_t size,
                           uint8_t *symbols, size_t *count);
