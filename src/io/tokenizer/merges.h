// Byte-pair encoding (BPE) of one word.
#pragma once

#include "io/tokenizer/vocabulary.h"

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; // lower ranks merge first
} Merge;

// A zeroed struct is ready for merges_add().
typedef struct {
    Merge *list;
    size_t count;

    // merges_index() fills in the remaining fields.
    int32_t byte_tokens[256]; // NO_TOKEN for a byte that the vocabulary lacks
    Merge *table;             // an open-addressing hash table of pairs
    uint8_t *filter;          // a Bloom filter with 8 bits per slot, which fits in the CPU cache
    int table_bits;
} Merges;

void merges_add(Merges *merges, Merge merge); // a later merge of the same pair wins
void merges_index(Merges *merges, const Vocabulary *vocabulary);
void merges_free(Merges *merges);

// One thread's scratch memory for merge_word(). Start with a zeroed struct.
typedef struct {
    struct BpeSymbol *symbols;
    uint64_t *tree;
    size_t capacity;
} MergeWorkspace;

void merge_workspace_free(MergeWorkspace *workspace);

enum { MAX_WORD_BYTES = 1 << 30 };

// Appends the word's tokens. It takes linear time, or O(n log n) for a contrived vocabulary.
void merge_word(const Merges *merges, MergeWorkspace *workspace, const char *text, size_t size,
                Tokens *tokens);
