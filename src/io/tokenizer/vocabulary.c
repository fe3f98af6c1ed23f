#include "io/tokenizer/vocabulary.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

void vocabulary_create(Vocabulary *vocabulary, size_t count) {
    size_t slots = 2;
    while (slots < 2 * count)
        slots *= 2;
    *vocabulary =
        (Vocabulary){.slots = reallocate(NULL, slots, sizeof(Slot)), .slot_mask = slots - 1};
    for (size_t i = 0; i < slots; i++)
        vocabulary->slots[i] = (Slot){.id = NO_TOKEN};
}

void vocabulary_free(Vocabulary *vocabulary) {
    free(vocabulary->bytes);
    free(vocabulary->entries);
    free(vocabulary->slots);
}

// The slot that has those bytes, or the free one where they belong.
static Slot *slot_for(const Vocabulary *vocabulary, const char *bytes, size_t size, uint64_t hash) {
    for (uint64_t i = hash;; i++) {
        Slot *slot = &vocabulary->slots[i & vocabulary->slot_mask];
        if (slot->id == NO_TOKEN)
            return slot;
        const VocabularyEntry *entry = &vocabulary->entries[slot->id];
        if (slot->check == hash >> 32 && entry->size == size &&
            memcmp(vocabulary->bytes + entry->at, bytes, size) == 0)
            return slot;
    }
}

static void make_room(Vocabulary *vocabulary, size_t id, size_t size) {
    if (id >= vocabulary->room) {
        vocabulary->room = 2 * id + 1;
        vocabulary->entries =
            reallocate(vocabulary->entries, vocabulary->room, sizeof(VocabularyEntry));
    }
    while (vocabulary->size <= id)
        vocabulary->entries[vocabulary->size++] = (VocabularyEntry){0};
    if (vocabulary->byte_count + size > vocabulary->byte_room) {
        vocabulary->byte_room = 2 * (vocabulary->byte_count + size);
        vocabulary->bytes = reallocate(vocabulary->bytes, vocabulary->byte_room, 1);
    }
}

bool vocabulary_add_unreachable(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                                Error *error) {
    if (id < 0 || id >= MAX_TOKENS)
        return fail_input(error, "its id must be a whole number from 0 to %d", MAX_TOKENS - 1);
    if (size == 0)
        return fail_input(error, "the token is empty");
    make_room(vocabulary, (size_t)id, size);
    if (vocabulary->entries[id].size)
        return fail_input(error, "another token also has the id %lld", (long long)id);
    vocabulary->entries[id] = (VocabularyEntry){(uint32_t)vocabulary->byte_count, (uint32_t)size};
    memcpy(vocabulary->bytes + vocabulary->byte_count, bytes, size);
    vocabulary->byte_count += size;
    return true;
}

bool vocabulary_add(Vocabulary *vocabulary, int64_t id, const char *bytes, size_t size,
                    Error *error) {
    const uint64_t hash = XXH3_64bits(bytes, size);
    Slot *slot = slot_for(vocabulary, bytes, size, hash);
    if (slot->id != NO_TOKEN)
        return fail_input(error, "the same token also has the id %d", slot->id);
    if (!vocabulary_add_unreachable(vocabulary, id, bytes, size, error))
        return false;
    *slot = (Slot){(uint32_t)(hash >> 32), (int32_t)id};
    return true;
}

int32_t vocabulary_find(const Vocabulary *vocabulary, const char *bytes, size_t size) {
    return slot_for(vocabulary, bytes, size, XXH3_64bits(bytes, size))->id;
}

const char *vocabulary_text(const Vocabulary *vocabulary, int32_t id, size_t *size) {
    *size = id >= 0 && (size_t)id < vocabulary->size ? vocabulary->entries[id].size : 0;
    return *size ? vocabulary->bytes + vocabulary->entries[id].at : "";
}
