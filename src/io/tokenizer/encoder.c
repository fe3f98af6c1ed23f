// Encodes text: matches added tokens, normalizes and pre-tokenizes the rest, and applies BPE.
#include <stdlib.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "io/tokenizer/internal.h"
#include "io/tokenizer/nfc.h"
#include "io/tokenizer/tokenizer.h"

enum { CACHED_WORDS = 1 << 16 };

// A word and its token ids, cached in one 64-byte cache line.
typedef struct {
    uint8_t size, count;
    char text[30];
    int32_t ids[8];
} CachedWord;

struct Encoder {
    const Tokenizer *tokenizer;
    Nfc *nfc; // NULL unless the tokenizer normalizes text
    WordIterator *words;
    MergeWorkspace workspace;
    CachedWord *cached; // a direct-mapped cache, indexed by the word's hash
    const char *text;   // the text being encoded, for error offsets
};

Encoder *encoder_create(const Tokenizer *tokenizer) {
    Encoder *encoder = allocate(1, sizeof *encoder);
    encoder->tokenizer = tokenizer;
    encoder->nfc = tokenizer->applies_nfc ? nfc_create() : NULL;
    if (!tokenizer->is_bytes) {
        encoder->words = words_create(&tokenizer->pre);
        encoder->cached =
            allocated(aligned_alloc(sizeof(CachedWord), CACHED_WORDS * sizeof(CachedWord)));
        memset(encoder->cached, 0, CACHED_WORDS * sizeof(CachedWord));
    }
    return encoder;
}

void encoder_free(Encoder *encoder) {
    if (!encoder)
        return;
    if (encoder->words)
        words_free(encoder->words);
    nfc_free(encoder->nfc);
    merge_workspace_free(&encoder->workspace);
    free(encoder->cached);
    free(encoder);
}

const Tokenizer *encoder_tokenizer(const Encoder *encoder) {
    return encoder->tokenizer;
}

static void encode_new_word(Encoder *encoder, const char *word, size_t size, Tokens *tokens) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    const int32_t whole =
        tokenizer->ignores_merges ? vocabulary_find(&tokenizer->vocabulary, word, size) : NO_TOKEN;
    if (whole != NO_TOKEN)
        tokens_append(tokens, whole);
    else
        merge_word(&tokenizer->merges, &encoder->workspace, word, size, tokens);
}

static void encode_word(Encoder *encoder, const char *word, size_t size, Tokens *tokens) {
    if (size > sizeof encoder->cached->text) {
        encode_new_word(encoder, word, size, tokens);
        return;
    }
    CachedWord *cached = &encoder->cached[XXH3_64bits(word, size) % CACHED_WORDS];
    const size_t before = tokens->count;
    if (tokens->capacity - before < COUNT_OF(cached->ids))
        tokens_reserve(tokens, COUNT_OF(cached->ids));
    if (cached->size == size && memcmp(cached->text, word, size) == 0) {
        memcpy(tokens->ids + before, cached->ids, sizeof cached->ids); // a fixed size is faster
        tokens->count += cached->count;
        return;
    }
    encode_new_word(encoder, word, size, tokens);
    const size_t count = tokens->count - before;
    if (count <= COUNT_OF(cached->ids)) {
        cached->size = (uint8_t)size;
        cached->count = (uint8_t)count;
        memcpy(cached->text, word, size);
        memcpy(cached->ids, tokens->ids + before, count * sizeof *cached->ids);
    }
}

static bool encode_plain(Encoder *encoder, const char *text, const char *end, Tokens *tokens,
                         Error *error) {
    const char *valid_end = text + words_start(encoder->words, text, (size_t)(end - text));
    if (valid_end < end)
        return fail_input(error, "the text is not UTF-8 at byte %td",
                          valid_end - encoder->text + 1);
    for (;;) {
        const char *word;
        size_t size;
        if (!words_next(encoder->words, &word, &size, error))
            return false;
        if (!size)
            return true;
        if (size > MAX_WORD_BYTES)
            return fail_input(error, "the text has a word of over %d bytes", MAX_WORD_BYTES);
        encode_word(encoder, word, size, tokens);
    }
}

typedef bool EncodeFunction(Encoder *encoder, const char *text, const char *end, Tokens *tokens,
                            Error *error);

// Emits the added tokens in the text, and passes the text between them to `next`.
static bool encode_around(const AddedTokens *added, EncodeFunction *next, Encoder *encoder,
                          const char *text, const char *end, Tokens *tokens, Error *error) {
    while (text < end) {
        const AddedTokenMatch found = added_tokens_search(added, text, end);
        if (text < found.start && !next(encoder, text, found.start, tokens, error))
            return false;
        if (found.id != NO_TOKEN)
            tokens_append(tokens, found.id);
        text = found.end;
    }
    return true;
}

static bool encode_normalized(Encoder *encoder, const char *text, const char *end, Tokens *tokens,
                              Error *error) {
    size_t size = (size_t)(end - text);
    if (encoder->nfc)
        text = nfc_normalize(encoder->nfc, text, &size);
    return encode_around(&encoder->tokenizer->added[1], encode_plain, encoder, text, text + size,
                         tokens, error);
}

bool encoder_encode(Encoder *encoder, const char *text, size_t size, Tokens *tokens, Error *error) {
    const size_t before = tokens->count;
    if (encoder->tokenizer->is_bytes || size == 0) {
        tokens_reserve(tokens, size);
        for (size_t i = 0; i < size; i++)
            tokens->ids[before + i] = (uint8_t)text[i];
        tokens->count += size;
        return true;
    }
    encoder->text = text;
    if (encode_around(&encoder->tokenizer->added[0], encode_normalized, encoder, text, text + size,
                      tokens, error))
        return true;
    tokens->count = before;
    return false;
}
