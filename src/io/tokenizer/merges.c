#include "io/tokenizer/merges.h"

#include <stdlib.h>

#define NO_RANK UINT32_MAX

enum { WINDOW = 2048, OVERLAP = 256 }; // in bytes

static const Merge NO_MERGE = {NO_TOKEN, NO_TOKEN, NO_TOKEN, NO_RANK};

void merges_add(Merges *merges, Merge merge) {
    merges->list = grow(merges->list, merges->count, sizeof merge);
    merges->list[merges->count++] = merge;
}

// Hashes a pair of tokens by multiplying by 2^64 / the golden ratio and keeping the top bits. The
// result is the index of the pair's bit in the filter. Divided by 8, it is the slot at which the
// search for the pair starts in the table.
static inline uint64_t hash_of(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t pair = (uint64_t)left << 32 | (uint64_t)right;
    return pair * 0x9E3779B97F4A7C15 >> (64 - 3 - merges->table_bits);
}

// Returns the slot that holds the pair, or the empty slot where it belongs.
static inline Merge *slot_of(const Merges *merges, int32_t left, int32_t right, uint64_t hash) {
    for (uint64_t i = hash / 8;; i++) {
        Merge *merge = &merges->table[i & (((uint64_t)1 << merges->table_bits) - 1)];
        if ((merge->left == left && merge->right == right) || merge->rank == NO_RANK)
            return merge;
    }
}

static inline const Merge *find_merge(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t hash = hash_of(merges, left, right);
    return merges->filter[hash / 8] >> hash % 8 & 1 ? slot_of(merges, left, right, hash)
                                                    : &NO_MERGE;
}

void merges_index(Merges *merges, const Vocabulary *vocabulary) {
    for (int byte = 0; byte < 256; byte++)
        merges->byte_tokens[byte] = vocabulary_find(vocabulary, &(char){(char)byte}, 1);
    size_t slots = 1;
    for (; slots <= 2 * merges->count; slots *= 2)
        merges->table_bits++;
    merges->filter = allocate(slots, 1);
    merges->table = reallocate(NULL, slots, sizeof(Merge));
    for (size_t i = 0; i < slots; i++)
        merges->table[i] = NO_MERGE;
    for (size_t i = 0; i < merges->count; i++) {
        const Merge merge = merges->list[i];
        const uint64_t hash = hash_of(merges, merge.left, merge.right);
        merges->filter[hash / 8] |= (uint8_t)(1 << hash % 8);
        *slot_of(merges, merge.left, merge.right, hash) = merge;
    }
}

void merges_free(Merges *merges) {
    free(merges->list);
    free(merges->table);
    free(merges->filter);
}

// A node in the linked list of a word's tokens, stored at the position of its first byte.
typedef struct BpeSymbol {
    int32_t id, merged; // `merged` is the token that results if this one merges with the next
    uint32_t previous, next;
} BpeSymbol;

// A word that is being encoded. `tree` is a tournament tree, in which each node holds the smaller
// of its two children's keys (see pair_key()). The root, at index 1, is therefore the next pair to
// merge. The pair that starts at position p is the leaf at index `count + p`.
typedef struct {
    const Merges *merges;
    BpeSymbol *symbols;
    uint64_t *tree;
    uint32_t count;
} BpeWord;

// Packs a pair's merge rank and position into one key. The smallest key belongs to the pair with
// the lowest rank and, among pairs of equal rank, to the leftmost.
static inline uint64_t pair_key(uint32_t rank, uint32_t position) {
    return (uint64_t)rank << 32 | position;
}

static inline uint64_t min_key(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

// Returns the key of the pair formed by the token at `position` and the next token. It also stores
// the result of merging them in the first token's `merged` field.
static inline uint64_t pair_at(BpeWord word, uint32_t position) {
    BpeSymbol *symbol = &word.symbols[position];
    const Merge *merge = symbol->next < word.count
                             ? find_merge(word.merges, symbol->id, word.symbols[symbol->next].id)
                             : &NO_MERGE;
    symbol->merged = merge->merged;
    return pair_key(merge->rank, position);
}

// Stores the key `pair` in the leaf for its position, and updates that leaf's ancestors.
static inline void update_tree(BpeWord word, uint64_t pair) {
    size_t node = word.count + (uint32_t)pair;
    for (; node > 1; node /= 2) {
        word.tree[node] = pair;
        pair = min_key(pair, word.tree[node ^ 1]);
    }
    word.tree[1] = pair;
}

static void merge_at(BpeWord word, uint32_t position) {
    BpeSymbol *symbol = &word.symbols[position];
    const uint32_t absorbed = symbol->next;
    symbol->id = symbol->merged;
    symbol->next = word.symbols[absorbed].next;
    if (symbol->next < word.count)
        word.symbols[symbol->next].previous = position;
    update_tree(word, pair_key(NO_RANK, absorbed));
    update_tree(word, pair_at(word, position));
    if (position)
        update_tree(word, pair_at(word, symbol->previous));
}

// Starts with one token per byte, and merges the lowest-ranked pair until no merge rule applies.
// Bytes that the vocabulary lacks are dropped.
static BpeWord merge_all(const Merges *merges, MergeWorkspace *workspace, const char *text,
                         size_t size) {
    if (workspace->capacity < size) {
        workspace->capacity = size + size / 8;
        workspace->symbols = reallocate(workspace->symbols, workspace->capacity, sizeof(BpeSymbol));
        workspace->tree = reallocate(workspace->tree, 2 * workspace->capacity, sizeof(uint64_t));
    }
    BpeWord word = {merges, workspace->symbols, workspace->tree};
    for (size_t i = 0; i < size; i++) {
        const int32_t id = merges->byte_tokens[(uint8_t)text[i]];
        word.symbols[word.count] = (BpeSymbol){id, NO_TOKEN, word.count - 1, word.count + 1};
        word.count += id != NO_TOKEN;
    }
    if (!word.count)
        return word;
    for (uint32_t position = 0; position < word.count; position++)
        word.tree[word.count + position] = pair_at(word, position);
    for (size_t node = word.count - 1; node; node--)
        word.tree[node] = min_key(word.tree[2 * node], word.tree[2 * node + 1]);
    while (word.tree[1] >> 32 != NO_RANK)
        merge_at(word, (uint32_t)word.tree[1]);
    return word;
}

// Appends the tokens that end at or before position `limit`, and returns the position at which the
// next token starts.
static uint32_t append_until(BpeWord word, uint32_t limit, Tokens *tokens) {
    tokens_reserve(tokens, word.count);
    uint32_t position = 0;
    for (; position < word.count && word.symbols[position].next <= limit;
         position = word.symbols[position].next)
        tokens->ids[tokens->count++] = word.symbols[position].id;
    return position;
}

// Encodes a long word in overlapping windows that fit in the CPU cache. The tokens in the last
// OVERLAP bytes of a window are discarded, and the next window starts at the first discarded token.
//
// A token sequence is the correct BPE encoding of its text if each adjacent pair of tokens, when
// decoded and encoded again, gives the same pair. That holds for every pair within one window. If
// the next window begins with the same token that was discarded first, the pair that spans the
// boundary was also a pair in the earlier window, and so the whole result is exact.
//
// Returns false if two windows disagree on that token, if one token fills a window, or if the
// vocabulary lacks one of the bytes. Real vocabularies do not cause the first two cases.
static bool merge_in_windows(const Merges *merges, MergeWorkspace *workspace, const char *text,
                             size_t size, Tokens *tokens) {
    for (int32_t boundary_token = NO_TOKEN;;) {
        const size_t count = size < WINDOW ? size : WINDOW;
        const BpeWord word = merge_all(merges, workspace, text, count);
        if (word.count < count ||
            (boundary_token != NO_TOKEN && word.symbols[0].id != boundary_token))
            return false;
        const uint32_t done = append_until(word, count == size ? WINDOW : WINDOW - OVERLAP, tokens);
        if (done == size || done == 0)
            return done == size;
        boundary_token = word.symbols[done].id;
        text += done;
        size -= done;
    }
}

void merge_word(const Merges *merges, MergeWorkspace *workspace, const char *text, size_t size,
                Tokens *tokens) {
    const size_t before = tokens->count;
    if (size > WINDOW && merge_in_windows(merges, workspace, text, size, tokens))
        return;
    tokens->count = before;
    append_until(merge_all(merges, workspace, text, size), UINT32_MAX, tokens);
}

void merge_workspace_free(MergeWorkspace *workspace) {
    free(workspace->symbols);
    free(workspace->tree);
}
