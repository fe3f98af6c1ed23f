#include "tokenizer/tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/text.h"
#include "tokenizer/spelling.h"

struct Tokenizer {
    char texts[256];
};

struct Encoder {
    const Tokenizer *tokenizer;
};

Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error) {
    if (strcmp(name, "bytes") != 0) {
        error_set(error, ERROR_INPUT, "%s: the only tokenizer is bytes", name);
        return NULL;
    }
    Tokenizer *tokenizer = allocate(1, sizeof *tokenizer);
    for (int i = 0; i < 256; i++)
        tokenizer->texts[i] = (char)i;
    return tokenizer;
}

void tokenizer_close(Tokenizer *tokenizer) {
    free(tokenizer);
}

int64_t tokenizer_size(const Tokenizer *tokenizer) {
    return 256;
}

bool tokenizer_is_bytes(const Tokenizer *tokenizer) {
    return true;
}

uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer) {
    return XXH3_64bits("bytes", 5);
}

int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text) {
    return NO_TOKEN;
}

int32_t tokenizer_bos(const Tokenizer *tokenizer) {
    return NO_TOKEN;
}

int32_t tokenizer_eos(const Tokenizer *tokenizer) {
    return NO_TOKEN;
}

const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size) {
    *size = id >= 0 && id < 256;
    return *size ? &tokenizer->texts[id] : "";
}

static bool write_json(const char *folder, const char *name, json_t *json, Error *error) {
    char *path = string_format("%s/%s", folder, name), *text = json_dumps(json, JSON_INDENT(2));
    const bool ok = file_replace(path, text, error);
    free(path);
    free(text);
    json_decref(json);
    return ok;
}

bool tokenizer_save(const Tokenizer *tokenizer, const char *folder, Error *error) {
    if (!folder_create(folder, error))
        return false;
    json_t *vocab = json_object();
    for (int byte = 0; byte < 256; byte++) {
        char text[3];
        spell_byte((uint8_t)byte, text);
        json_object_set_new(vocab, text, json_integer(byte));
    }
    json_t *level = json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                              "trim_offsets", false, "use_regex", false);
    return write_json(folder, "tokenizer.json",
                      json_pack("{ss s[] sO so s{ss so s[]}}", "version", "1.0", "added_tokens",
                                "pre_tokenizer", level, "decoder", level, "model", "type", "BPE",
                                "vocab", vocab, "merges"),
                      error) &&
           write_json(folder, "tokenizer_config.json",
                      json_pack("{ss sb}", "tokenizer_class", "PreTrainedTokenizerFast",
                                "clean_up_tokenization_spaces", false),
                      error);
}

Encoder *encoder_create(const Tokenizer *tokenizer) {
    Encoder *encoder = allocate(1, sizeof *encoder);
    encoder->tokenizer = tokenizer;
    return encoder;
}

void encoder_free(Encoder *encoder) {
    free(encoder);
}

const Tokenizer *encoder_tokenizer(const Encoder *encoder) {
    return encoder->tokenizer;
}

bool encoder_encode(Encoder *encoder, const char *text, size_t size, Tokens *tokens, Error *error) {
    tokens_reserve(tokens, size);
    for (size_t i = 0; i < size; i++)
        tokens->ids[tokens->count++] = (uint8_t)text[i];
    return true;
}
