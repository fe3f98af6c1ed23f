// Tokens' bytes by id, and ids by bytes.
#pragma once

#include "io/tokenizer/tokenizer.h"

enum { MAX_TOKENS = 1 << 24 };

typedef struct {
    uint32_t at, size; // in `bytes`
} VocabularyEntry;

typedef struct {
    uint32_t check; // part of the hash
    int32_t id;
} Slot;

typedef struct {
    char *bytes;
    size_t byte_count, byte_room;
    VocabularyEntry *entries; // by id
    size_t size, room;
    Slot *slots;
    size_t slot_mask;
} Vocabulary;

// `count` is the most that will be added.
void vocabulary_create(Vocabulary *vocabulary, size_t count);
void vocabulary_free(Vocabulary *vocabulary);

// Fails if the id or the bytes are taken.
bool vocabulary_add(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                    Error *error);

// The same for a token that merging never makes, which cannot be found by its bytes.
bool vocabulary_add_unreachable(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                                Error *error);

int32_t vocabulary_find(const Vocabulary *vocabulary, const char *bytes, size_t size);
const char *vocabulary_text(const Vocabulary *vocabulary, int32_t id, size_t *size);
