// The pre-tokenizer, which splits text into the words that BPE encodes. Each regex in turn splits
// every piece into its matches and the gaps between them.
#pragma once

#include <jansson.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "io/tokenizer/pattern.h"

// Maps Unicode to one-byte symbols, one for each class of code points that the regexes treat alike.
// PCRE2 matches the symbols, so its Unicode version is irrelevant and a class test is one lookup.
typedef struct {
    uint8_t *symbols;              // indexed by code point; ASCII maps to itself
    uint32_t representatives[256]; // a representative code point for each symbol
    int size;
} Alphabet;

enum { MAX_PATTERNS = 16 };

// A zeroed struct, once compiled, does not split the text.
typedef struct {
    Regex patterns[MAX_PATTERNS];
    size_t count;
    bool adds_space;              // ByteLevel's add_prefix_space
    size_t patterns_before_space; // the number of regexes that run before the space is added
    Alphabet alphabet;
    pcre2_code *compiled[MAX_PATTERNS];
    bool has_jit; // whether PCRE2 JIT-compiled all the regexes
} PreTokenizer;

// Adds the steps of the `pre_tokenizer` object of a tokenizer.json.
bool pre_tokenizer_read_json(PreTokenizer *pre, const json_t *pre_tokenizer, Error *error);
bool pre_tokenizer_add(PreTokenizer *pre, const char *pattern, Error *error);
bool pre_tokenizer_compile(PreTokenizer *pre, Error *error);
void pre_tokenizer_free(PreTokenizer *pre);

// One thread's iterator over the words of a text.
typedef struct WordIterator WordIterator;

WordIterator *words_create(const PreTokenizer *pre);
void words_free(WordIterator *words);

// Starts on a text and returns the size of its valid UTF-8 prefix. Iterate only if it is all valid.
size_t words_start(WordIterator *words, const char *text, size_t size);

// Gives the next word, which is valid until the next call. Its size is 0 after the last word.
bool words_next(WordIterator *words, const char **word, size_t *size, Error *error);
