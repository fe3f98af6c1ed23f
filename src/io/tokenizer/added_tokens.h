// Added tokens, such as special tokens, which are matched in the text before pre-tokenization.
#pragma once

#include "io/tokenizer/vocabulary.h"

typedef struct {
    char *text;
    int32_t id;
} AddedToken;

// A zeroed struct is an empty set.
typedef struct {
    AddedToken *tokens; // sorted by text
    size_t count;
    bool starts[256]; // starts[b] is true if some token starts with byte b
} AddedTokens;

void added_tokens_insert(AddedTokens *added, const char *text, int32_t id); // `text` is not empty
void added_tokens_free(AddedTokens *added);

// Returns the id of the token with exactly that text in either of a tokenizer's sets, or NO_TOKEN.
int32_t added_tokens_find(const AddedTokens sets[static 2], const char *text);

typedef struct {
    const char *start, *end;
    int32_t id;
} AddedTokenMatch;

// Returns the leftmost-longest match, or an empty match at `end` with the id NO_TOKEN.
AddedTokenMatch added_tokens_search(const AddedTokens *added, const char *text, const char *end);
