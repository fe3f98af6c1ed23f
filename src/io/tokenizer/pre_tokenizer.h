// Cuts text into the words within which tokens merge. Each pattern in turn cuts every piece into
// its matches and the gaps between them.
#pragma once

#include <jansson.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "io/tokenizer/alphabet.h"

enum { MAX_PATTERNS = 16 };

// All zeros, once compiled, leaves a text whole.
typedef struct {
    Regex patterns[MAX_PATTERNS];
    size_t count;
    bool adds_space;      // to each piece that does not start with one,
    size_t space_follows; // when this many patterns have cut it
    Alphabet alphabet;
    pcre2_code *compiled[MAX_PATTERNS];
    bool has_jit; // whether PCRE2 could make machine code of them all
} PreTokenizer;

// Adds the steps of the `pre_tokenizer` object of a tokenizer.json.
bool pre_tokenizer_read_json(PreTokenizer *pre, const json_t *pre_tokenizer, Error *error);
bool pre_tokenizer_add(PreTokenizer *pre, const char *pattern, Error *error);
bool pre_tokenizer_compile(PreTokenizer *pre, Error *error);
void pre_tokenizer_free(PreTokenizer *pre);

// One thread's means of splitting.
typedef struct WordIterator WordIterator;

WordIterator *words_create(const PreTokenizer *pre);
void words_free(WordIterator *words);

// Returns how many of the text's bytes are UTF-8. Its words can be read if that is all of them.
size_t words_start(WordIterator *words, const char *text, size_t size);

// The next word lasts until the next call. Its size is 0 after the last.
bool words_next(WordIterator *words, const char **word, size_t *size, Error *error);
