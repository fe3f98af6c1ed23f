// Tokens that are cut out of a text wherever they appear, before it is split into words.
#pragma once

#include "io/tokenizer/vocabulary.h"

typedef struct {
    char *text;
    int32_t id;
} AddedToken;

// All zeros is an empty set.
typedef struct {
    AddedToken *tokens; // in byte order
    size_t count;
    bool starts[256]; // whether one starts with that byte
} AddedTokens;

void added_tokens_insert(AddedTokens *added, const char *text, int32_t id); // not an empty text
void added_tokens_free(AddedTokens *added);

int32_t added_tokens_find(const AddedTokens sets[static 2], const char *text);

typedef struct {
    const char *start, *end;
    int32_t id;
} AddedTokenMatch;

// The leftmost, and of those the longest. If there is none, it is NO_TOKEN at the text's end.
AddedTokenMatch added_tokens_search(const AddedTokens *added, const char *text, const char *end);
