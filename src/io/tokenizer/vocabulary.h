// The vocabulary, which maps token ids to bytes and back, and lists of token ids.
#pragma once

#include "base/bytes.h"

enum { NO_TOKEN = -1 };

// A growable list of token ids. A zeroed struct is empty.
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} Tokens;

void tokens_reserve(Tokens *tokens, size_t more);
void tokens_append(Tokens *tokens, int32_t id);
void tokens_free(Tokens *tokens);

typedef struct {
    uint32_t at, size; // the token's offset and length in Vocabulary.bytes
} VocabularyEntry;

typedef struct {
    uint32_t check; // the upper 32 bits of the token's hash, compared before its bytes
    int32_t id;
} VocabularySlot;

typedef struct {
    Bytes bytes;              // the bytes of all tokens, concatenated
    VocabularyEntry *entries; // indexed by token id
    size_t size, capacity;
    VocabularySlot *slots; // an open-addressing hash table from a token's bytes to its id
    size_t slot_mask;
} Vocabulary;

// Creates an empty vocabulary. Its hash table does not grow, so call vocabulary_add() at most
// `count` times.
void vocabulary_create(Vocabulary *vocabulary, size_t count);
void vocabulary_free(Vocabulary *vocabulary);

// Fails if another token has the same id or the same bytes.
bool vocabulary_add(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                    Error *error);

// Adds a token that BPE never produces, such as a special token. vocabulary_text() can decode it,
// but vocabulary_find() does not return it.
bool vocabulary_add_unreachable(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                                Error *error);

int32_t vocabulary_find(const Vocabulary *vocabulary, const char *bytes, size_t size);
const char *vocabulary_text(const Vocabulary *vocabulary, int32_t id, size_t *size);

// Writes the printable character that stands for `byte` in GPT-2's byte-level encoding, and a NUL.
void encode_byte_level(uint8_t byte, char text[static 3]);

// Decodes byte-level text into at most `size` bytes. Returns false if it is not in that encoding.
bool decode_byte_level(const char *text, size_t size, char *bytes, size_t *count);
