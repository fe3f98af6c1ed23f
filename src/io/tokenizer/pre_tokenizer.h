// The pre-tokenizer, which splits text into the words that BPE encodes. It applies a list of
// regexes. The first regex splits the text into pieces: its matches, and the gaps between them.
// Each later regex splits every piece further in the same way, and the final pieces are the words.
#pragma once

#include <jansson.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "io/tokenizer/pattern.h"

// Maps each Unicode code point to a one-byte symbol. Non-ASCII code points share a symbol if no
// regex distinguishes them. Both the text and the regexes are translated into symbols before PCRE2
// sees them. The result therefore does not depend on PCRE2's version of Unicode, and testing a
// character against a class takes only one table lookup.
typedef struct {
    uint8_t *symbols;              // indexed by code point; ASCII maps to itself
    uint32_t representatives[256]; // a representative code point for each symbol
    int size;
} Alphabet;

enum { MAX_PATTERNS = 16 };

// Start with a zeroed struct, add the regexes, and call pre_tokenizer_compile(). With no regexes,
// the whole text is one word.
typedef struct {
    Regex patterns[MAX_PATTERNS];
    size_t count;
    bool adds_space;              // add_prefix_space of tokenizer.json's ByteLevel step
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

// Starts iterating over `text`, and returns the number of leading bytes that are valid UTF-8. Call
// words_next() only if that number equals `size`.
size_t words_start(WordIterator *words, const char *text, size_t size);

// Sets `*word` and `*size` to the next word, which stays valid until the next call. Sets `*size` to
// 0 when there are no more words.
bool words_next(WordIterator *words, const char **word, size_t *size, Error *error);
