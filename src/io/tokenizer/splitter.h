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
    Pattern patterns[MAX_PATTERNS];
    size_t count;
    bool adds_space;      // to each piece that does not start with one,
    size_t space_follows; // when this many patterns have cut it
    Alphabet alphabet;
    pcre2_code *compiled[MAX_PATTERNS];
    bool is_native; // whether PCRE2 could make machine code of them all
} Splitter;

// Adds the steps of the `pre_tokenizer` object of a tokenizer.json.
bool splitter_read_json(Splitter *splitter, const json_t *pre_tokenizer, Error *error);
bool splitter_add(Splitter *splitter, const char *pattern, Error *error);
bool splitter_compile(Splitter *splitter, Error *error);
void splitter_free(Splitter *splitter);

// One thread's means of splitting.
typedef struct Words Words;

Words *words_create(const Splitter *splitter);
void words_free(Words *words);

// Returns how many of the text's bytes are UTF-8. Its words can be read if that is all of them.
size_t words_start(Words *words, const char *text, size_t size);

// The next word lasts until the next call. Its size is 0 after the last.
bool words_next(Words *words, const char **word, size_t *size, Error *error);
