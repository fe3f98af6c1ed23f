// Byte-pair encoding of one word.
#pragma once

#include "io/tokenizer/vocabulary.h"

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; // the lowest merges first
} Merge;

// All zeros is ready for merges_add().
typedef struct {
    Merge *list;
    size_t count;

    // From merges_index():
    int32_t byte_tokens[256]; // NO_TOKEN for a byte that the vocabulary lacks
    Merge *table;             // by a hash of the pair
    uint8_t *filter; // a bit for each eighth of a place in it, so most misses stay in cache
    int table_bits;
} Merges;

void merges_add(Merges *merges, Merge merge); // it replaces an earlier one of the same pair
void merges_index(Merges *merges, const Vocabulary *vocabulary);
void merges_free(Merges *merges);

// One thread's room to work in. All zeros is ready.
typedef struct {
    struct BpeSymbol *symbols;
    uint64_t *tree;
    size_t capacity;
} MergeWorkspace;

void merge_workspace_free(MergeWorkspace *workspace);

enum { MAX_WORD_BYTES = 1 << 30 };

// Appends the word's tokens, in linear time, or at worst n log n.
void merge_word(const Merges *merges, MergeWorkspace *workspace, const char *text, size_t size,
                Tokens *tokens);
