// Tokens' bytes by id, and ids by bytes.
#pragma once

#include "base/bytes.h"

enum { NO_TOKEN = -1 };

// All zeros is an empty list.
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} Tokens;

void tokens_reserve(Tokens *tokens, size_t more); // makes room for that many more
void tokens_append(Tokens *tokens, int32_t id);
void tokens_free(Tokens *tokens);

typedef struct {
    uint32_t at, size; // in `bytes`
} VocabularyEntry;

typedef struct {
    uint32_t check; // part of the hash
    int32_t id;
} VocabularySlot;

typedef struct {
    Bytes bytes;
    VocabularyEntry *entries; // by id
    size_t size, capacity;
    VocabularySlot *slots;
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

// Writes the byte's character as UTF-8, and a NUL.
void spell_byte(uint8_t byte, char text[static 3]);

// Writes the bytes that `text` spells, which are at most `size`. False if it is no such spelling.
bool decode_byte_level(const char *text, size_t size, char *bytes, size_t *count);
