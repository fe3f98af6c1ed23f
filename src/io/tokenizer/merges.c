#include "io/tokenizer/merges.h"

#include <stdlib.h>

#define NO_RANK UINT32_MAX

enum { WINDOW = 2048, OVERLAP = 256 }; // in bytes

static const Merge NO_MERGE = {NO_TOKEN, NO_TOKEN, NO_TOKEN, NO_RANK};

void merges_add(Merges *merges, Merge merge) {
    merges->list = grow(merges->list, merges->count, sizeof merge);
    merges->list[merges->count++] = merge;
}

// The pair's bit in the filter. An eighth of that is its place in the table.
static inline uint64_t hash_of(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t pair = (uint64_t)left << 32 | (uint64_t)right;
    return pair * 0x9E3779B97F4A7C15 >> (64 - 3 - merges->table_bits);
}

// The place that has the pair, or the free one where it belongs.
static inline Merge *place_of(const Merges *merges, int32_t left, int32_t right, uint64_t hash) {
    for (uint64_t i = hash / 8;; i++) {
        Merge *merge = &merges->table[i & (((uint64_t)1 << merges->table_bits) - 1)];
        if ((merge->left == left && merge->right == right) || merge->rank == NO_RANK)
            return merge;
    }
}

static inline const Merge *find_merge(const Merges *merges, int32_t left, int32_t right) {
    const uint64_t hash = hash_of(merges, left, right);
    return merges->filter[hash / 8] >> hash % 8 & 1 ? place_of(merges, left, right, hash)
                                                    : &NO_MERGE;
}

void merges_index(Merges *merges, const Vocabulary *vocabulary) {
    for (int byte = 0; byte < 256; byte++)
        merges->byte_tokens[byte] = vocabulary_find(vocabulary, &(char){(char)byte}, 1);
    size_t places = 1;
    for (; places <= 2 * merges->count; places *= 2)
        merges->table_bits++;
    merges->filter = allocate(places, 1);
    merges->table = reallocate(NULL, places, sizeof(Merge));
    for (size_t i = 0; i < places; i++)
        merges->table[i] = NO_MERGE;
    for (size_t i = 0; i < merges->count; i++) {
        const Merge merge = merges->list[i];
        const uint64_t hash = hash_of(merges, merge.left, merge.right);
        merges->filter[hash / 8] |= (uint8_t)(1 << hash % 8);
        *place_of(merges, merge.left, merge.right, hash) = merge;
    }
}

void merges_free(Merges *merges) {
    free(merges->list);
    free(merges->table);
    free(merges->filter);
}

// A token of the word so far, at the place of its first byte.
typedef struct Symbol {
    int32_t id, merged; // what it would make with the next
    uint32_t previous, next;
} Symbol;

// The pairs play a knock-out contest, by rank and then by place. It is a binary tree in an array:
// the winner is at 1, and the pair at `place` enters at `count + place`.
typedef struct {
    const Merges *merges;
    Symbol *symbols;
    uint64_t *contest;
    uint32_t count;
} Word;

static inline uint64_t entrant(uint32_t rank, uint32_t place) {
    return (uint64_t)rank << 32 | place;
}

static inline uint64_t winner(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static inline uint64_t pair_at(Word word, uint32_t place) {
    Symbol *symbol = &word.symbols[place];
    const Merge *merge = symbol->next < word.count
                             ? find_merge(word.merges, symbol->id, word.symbols[symbol->next].id)
                             : &NO_MERGE;
    symbol->merged = merge->merged;
    return entrant(merge->rank, place);
}

static inline void replay(Word word, uint64_t pair) {
    size_t node = word.count + (uint32_t)pair;
    for (; node > 1; node /= 2) {
        word.contest[node] = pair;
        pair = winner(pair, word.contest[node ^ 1]);
    }
    word.contest[1] = pair;
}

static void merge_at(Word word, uint32_t place) {
    Symbol *symbol = &word.symbols[place];
    const uint32_t absorbed = symbol->next;
    symbol->id = symbol->merged;
    symbol->next = word.symbols[absorbed].next;
    if (symbol->next < word.count)
        word.symbols[symbol->next].previous = place;
    replay(word, entrant(NO_RANK, absorbed));
    replay(word, pair_at(word, place));
    if (place)
        replay(word, pair_at(word, symbol->previous));
}

static Word merge_all(const Merges *merges, Merger *merger, const char *text, size_t size) {
    if (merger->room < size) {
        merger->room = size + size / 8;
        merger->symbols = reallocate(merger->symbols, merger->room, sizeof(Symbol));
        merger->contest = reallocate(merger->contest, 2 * merger->room, sizeof(uint64_t));
    }
    Word word = {merges, merger->symbols, merger->contest};
    for (size_t i = 0; i < size; i++) {
        const int32_t id = merges->byte_tokens[(uint8_t)text[i]];
        word.symbols[word.count] = (Symbol){id, NO_TOKEN, word.count - 1, word.count + 1};
        word.count += id != NO_TOKEN;
    }
    if (!word.count)
        return word;
    for (uint32_t place = 0; place < word.count; place++)
        word.contest[word.count + place] = pair_at(word, place);
    for (size_t node = word.count - 1; node; node--)
        word.contest[node] = winner(word.contest[2 * node], word.contest[2 * node + 1]);
    while (word.contest[1] >> 32 != NO_RANK)
        merge_at(word, (uint32_t)word.contest[1]);
    return word;
}

// Appends the tokens that end by `limit`, and returns where the next one starts.
static uint32_t append_until(Word word, uint32_t limit, Tokens *tokens) {
    tokens_reserve(tokens, word.count);
    uint32_t place = 0;
    for (; place < word.count && word.symbols[place].next <= limit;
         place = word.symbols[place].next)
        tokens->ids[tokens->count++] = word.symbols[place].id;
    return place;
}

// A long word goes in windows that stay in cache. A row of tokens is the encoding of its text if
// each two neighbours are that of theirs. So two windows join exactly if the second starts with the
// token that the first has there. False if one does not, which takes a contrived vocabulary.
static bool merge_in_windows(const Merges *merges, Merger *merger, const char *text, size_t size,
                             Tokens *tokens) {
    for (int32_t joint = NO_TOKEN;;) {
        const size_t count = size < WINDOW ? size : WINDOW;
        const Word word = merge_all(merges, merger, text, count);
        if (word.count < count || (joint != NO_TOKEN && word.symbols[0].id != joint))
            return false;
        const uint32_t done = append_until(word, count == size ? WINDOW : WINDOW - OVERLAP, tokens);
        if (done == size || done == 0)
            return done == size;
        joint = word.symbols[done].id;
        text += done;
        size -= done;
    }
}

void merge_word(const Merges *merges, Merger *merger, const char *text, size_t size,
                Tokens *tokens) {
    const size_t before = tokens->count;
    if (size > WINDOW && merge_in_windows(merges, merger, text, size, tokens))
        return;
    tokens->count = before;
    append_until(merge_all(merges, merger, text, size), UINT32_MAX, tokens);
}

void merger_free(Merger *merger) {
    free(merger->symbols);
    free(merger->contest);
}
