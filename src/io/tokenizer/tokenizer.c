#include <endian.h>
#include <stdlib.h>
#include <xxhash.h>

#include "io/tokenizer/internal.h"

static bool is_bytes(const Tokenizer *tokenizer) {
    for (int32_t byte = 0; byte < 256; byte++) {
        if (tokenizer->merges.byte_tokens[byte] != byte)
            return false;
    }
    return tokenizer_size(tokenizer) == 256 && !tokenizer->splitter.adds_space &&
           !tokenizer->added[0].count && !tokenizer->added[1].count;
}

bool tokenizer_finish(Tokenizer *tokenizer, const char *path, const Notes *notes, Error *error) {
    merges_index(&tokenizer->merges, &tokenizer->vocabulary);
    tokenizer->is_bytes = is_bytes(tokenizer);
    int lacking = 0;
    for (int byte = 0; byte < 0xF5; byte++) // UTF-8 has no others, nor C0 or C1
        lacking += tokenizer->merges.byte_tokens[byte] == NO_TOKEN && byte != 0xC0 && byte != 0xC1;
    if (lacking)
        note(notes, "%s has no token for %d of the bytes that text can hold, and drops them", path,
             lacking);
    return splitter_compile(&tokenizer->splitter, error) || fail_within(error, "%s", path);
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer)
        return;
    added_tokens_free(&tokenizer->added[0]);
    added_tokens_free(&tokenizer->added[1]);
    splitter_free(&tokenizer->splitter);
    vocabulary_free(&tokenizer->vocabulary);
    merges_free(&tokenizer->merges);
    config_files_free(&tokenizer->files);
    free(tokenizer);
}

int64_t tokenizer_size(const Tokenizer *tokenizer) {
    return (int64_t)tokenizer->vocabulary.size;
}

bool tokenizer_is_bytes(const Tokenizer *tokenizer) {
    return tokenizer->is_bytes;
}

static uint64_t with_number(uint64_t hash, uint64_t number) {
    const uint64_t stored = htole64(number);
    return XXH3_64bits_withSeed(&stored, sizeof stored, hash);
}

static uint64_t with_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), hash);
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    if (tokenizer->is_bytes)
        return with_text(0, "bytes");
    uint64_t hash = with_number(0, tokenizer->ignores_merges);
    for (int32_t id = 0; id < tokenizer_size(tokenizer); id++) {
        size_t size;
        const char *bytes = tokenizer_text(tokenizer, id, &size);
        hash = XXH3_64bits_withSeed(bytes, size, hash);
    }
    for (size_t i = 0; i < tokenizer->merges.count; i++) {
        const Merge merge = tokenizer->merges.list[i];
        hash = with_number(hash, (uint64_t)merge.left << 32 | (uint64_t)merge.right);
    }
    const Splitter *splitter = &tokenizer->splitter;
    for (size_t i = 0; i < splitter->count; i++)
        hash = with_text(hash, splitter->patterns[i].source);
    hash = with_number(hash, splitter->adds_space ? 1 + splitter->space_follows : 0);

    // A sum, since transformers may change which added tokens are `normalized` when it saves them.
    for (const AddedTokens *added = tokenizer->added; added < tokenizer->added + 2; added++) {
        for (size_t i = 0; i < added->count; i++)
            hash += with_text((uint64_t)added->tokens[i].id, added->tokens[i].text);
    }
    return hash;
}

int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text) {
    const int32_t id = added_tokens_find(&tokenizer->added[0], text);
    return id != NO_TOKEN ? id : added_tokens_find(&tokenizer->added[1], text);
}

int32_t tokenizer_bos(const Tokenizer *tokenizer) {
    return tokenizer->bos;
}

int32_t tokenizer_eos(const Tokenizer *tokenizer) {
    return tokenizer->eos;
}

const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size) {
    return vocabulary_text(&tokenizer->vocabulary, id, size);
}
