// Byte-pair encoding (BPE) of one word, which is a piece of text that the pre-tokenizer has split
// off.
#pragma once

#include "io/tokenizer/vocabulary.h"

// A merge rule: the adjacent tokens `left` and `right` become the token `merged`.
typedef struct {
    int32_t left, right, merged;
    uint32_t rank; // lower ranks merge first
} Merge;

// A zeroed struct is ready for merges_add().
typedef struct {
    Merge *list;
    size_t count;

    // merges_index() fills in the remaining fields. Before a pair of tokens is looked up in
    // `table`, it is tested against `filter`, which is small enough to stay in the CPU cache.
    int32_t byte_tokens[256]; // each byte's token, or NO_TOKEN if the vocabulary lacks it
    Merge *table;             // an open-addressing hash table, keyed by (left, right)
    uint8_t *filter;          // a Bloom filter with 8 bits for each slot of `table`
    int table_bits;           // `table` has 2^table_bits slots
} Merges;

void merges_add(Merges *merges, Merge merge); // replaces an earlier rule for the same pair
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

// Encodes a word and appends its tokens to `tokens`. A long word is encoded in fixed-size windows,
// which takes linear time. In the rare case that the windows cannot reproduce the exact result, the
// word is encoded as a whole, in O(n log n) time.
void merge_word(const Merges *merges, MergeWorkspace *workspace, const char *text, size_t size,
                Tokens *tokens);
