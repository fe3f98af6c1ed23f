#include "io/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MAX_TOKENS = 1 << 24 };

void tokens_reserve(Tokens *tokens, size_t more) {
    if (tokens->capacity - tokens->count >= more)
        return;
    tokens->capacity = tokens->count * 2 + more;
    tokens->ids = reallocate(tokens->ids, tokens->capacity, sizeof *tokens->ids);
}

void tokens_append(Tokens *tokens, int32_t id) {
    tokens_reserve(tokens, 1);
    tokens->ids[tokens->count++] = id;
}

void tokens_free(Tokens *tokens) {
    free(tokens->ids);
    *tokens = (Tokens){0};
}

void vocabulary_create(Vocabulary *vocabulary, size_t count) {
    size_t slots = 2;
    while (slots < 2 * count)
        slots *= 2;
    *vocabulary = (Vocabulary){.slots = reallocate(NULL, slots, sizeof(VocabularySlot)),
                               .slot_mask = slots - 1};
    for (size_t i = 0; i < slots; i++)
        vocabulary->slots[i] = (VocabularySlot){.id = NO_TOKEN};
}

void vocabulary_free(Vocabulary *vocabulary) {
    bytes_free(&vocabulary->bytes);
    free(vocabulary->entries);
    free(vocabulary->slots);
}

// Returns the hash slot that holds the token `bytes`, or the empty slot where it belongs.
static VocabularySlot *slot_for(const Vocabulary *vocabulary, const char *bytes, size_t size,
                                uint64_t hash) {
    for (uint64_t i = hash;; i++) {
        VocabularySlot *slot = &vocabulary->slots[i & vocabulary->slot_mask];
        if (slot->id == NO_TOKEN)
            return slot;
        const VocabularyEntry *entry = &vocabulary->entries[slot->id];
        if (slot->check == hash >> 32 && entry->size == size &&
            memcmp(vocabulary->bytes.data + entry->at, bytes, size) == 0)
            return slot;
    }
}

static void extend_entries(Vocabulary *vocabulary, size_t id) {
    if (id >= vocabulary->capacity) {
        vocabulary->capacity = 2 * id + 1;
        vocabulary->entries =
            reallocate(vocabulary->entries, vocabulary->capacity, sizeof(VocabularyEntry));
    }
    while (vocabulary->size <= id)
        vocabulary->entries[vocabulary->size++] = (VocabularyEntry){0};
}

bool vocabulary_add_unreachable(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                                Error *error) {
    if (id < 0 || id >= MAX_TOKENS)
        return fail_input(error, "its id must be a whole number from 0 to %d", MAX_TOKENS - 1);
    if (size == 0)
        return fail_input(error, "the token is empty");
    extend_entries(vocabulary, (size_t)id);
    if (vocabulary->entries[id].size)
        return fail_input(error, "another token also has the id %lld", (long long)id);
    vocabulary->entries[id] = (VocabularyEntry){(uint32_t)vocabulary->bytes.size, (uint32_t)size};
    bytes_append(&vocabulary->bytes, bytes, size);
    return true;
}

bool vocabulary_add(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                    Error *error) {
    const uint64_t hash = XXH3_64bits(bytes, size);
    VocabularySlot *slot = slot_for(vocabulary, bytes, size, hash);
    if (slot->id != NO_TOKEN)
        return fail_input(error, "the same token also has the id %d", slot->id);
    if (!vocabulary_add_unreachable(vocabulary, id, bytes, size, error))
        return false;
    *slot = (VocabularySlot){(uint32_t)(hash >> 32), (int32_t)id};
    return true;
}

int32_t vocabulary_find(const Vocabulary *vocabulary, const char *bytes, size_t size) {
    return slot_for(vocabulary, bytes, size, XXH3_64bits(bytes, size))->id;
}

const char *vocabulary_text(const Vocabulary *vocabulary, int32_t id, size_t *size) {
    *size = id >= 0 && (size_t)id < vocabulary->size ? vocabulary->entries[id].size : 0;
    return *size ? vocabulary->bytes.data + vocabulary->entries[id].at : "";
}

// GPT-2's byte-level encoding writes each byte as a printable character. Most bytes map to the code
// point of the same value. The bytes 0 to 32, 127 to 160 and 173 are not printable, so they map to
// consecutive code points from U+0100 on. FOR_N is the code point for byte N.
enum { FOR_0 = 0x100, FOR_127 = FOR_0 + 33, FOR_173 = FOR_127 + 34 };

static uint32_t character_of(uint32_t byte) {
    if (byte <= 32)
        return FOR_0 + byte;
    if (byte >= 127 && byte <= 160)
        return FOR_127 + byte - 127;
    return byte == 173 ? FOR_173 : byte;
}

// The inverse of character_of(). The cast to uint8_t maps FOR_0 + b back to b. A code point outside
// the encoding also gives some byte, so the caller must check the result with character_of().
static uint8_t byte_of(uint32_t character) {
    if (character >= FOR_173)
        return 173;
    return (uint8_t)(character >= FOR_127 ? character - FOR_127 + 127 : character);
}

void encode_byte_level(uint8_t byte, char text[static 3]) {
    const uint32_t character = character_of(byte);
    const bool is_ascii = character < 0x80;
    text[0] = (char)(is_ascii ? character : 0xC0 | character >> 6);
    text[1] = (char)(is_ascii ? 0 : 0x80 | (character & 0x3F));
    text[2] = '\0';
}

bool decode_byte_level(const char *text, size_t size, char *bytes, size_t *count) {
    *count = 0;
    for (size_t i = 0; i < size; i++) {
        uint32_t character = (uint8_t)text[i];
        if (character >= 0x80) {
            // Every character of the encoding takes at most two bytes in UTF-8.
            if (character >= 0xE0 || ++i == size)
                return false;
            character = (character & 0x1F) << 6 | ((uint8_t)text[i] & 0x3F);
        }
        const uint8_t byte = byte_of(character);
        if (character_of(byte) != character)
            return false;
        bytes[(*count)++] = (char)byte;
    }
    return true;
}
