// Text to token ids and back, by byte-level BPE.
#pragma once

#include "base/util.h"

enum { NO_TOKEN = -1 };

// All zeros is an empty list.
typedef struct {
    int32_t *ids;
    size_t count, room;
} Tokens;

void tokens_reserve(Tokens *tokens, size_t more); // makes room for that many more
void tokens_append(Tokens *tokens, int32_t id);
void tokens_free(Tokens *tokens);

// It does not change once it is open, so threads may share it.
typedef struct Tokenizer Tokenizer;

// `name` is "bytes", a tokenizer.json, a tiktoken rank file, a folder that has one, a run's folder,
// or a model on the hub. Returns NULL on failure.
Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error);
void tokenizer_close(Tokenizer *tokenizer);

int64_t tokenizer_size(const Tokenizer *tokenizer); // the largest id, plus one

// Whether each byte's id is its value, with no merges and no added tokens.
bool tokenizer_is_bytes(const Tokenizer *tokenizer);

// Equal for two tokenizers that give the same ids, however their files are laid out. Datasets store
// it, so it must never change.
uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer);

// The added token with exactly that text, or NO_TOKEN.
int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text);

// Those that its tokenizer_config.json names, or NO_TOKEN.
int32_t tokenizer_bos(const Tokenizer *tokenizer);
int32_t tokenizer_eos(const Tokenizer *tokenizer);

// A token's bytes, which need not be whole characters. An id that has no token has none.
const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size);

// Writes the files from which both Moxie and transformers load it.
bool tokenizer_save(const Tokenizer *tokenizer, const char *folder, Error *error);

// One thread's means of encoding.
typedef struct Encoder Encoder;

Encoder *encoder_create(const Tokenizer *tokenizer);
void encoder_free(Encoder *encoder);
const Tokenizer *encoder_tokenizer(const Encoder *encoder);

// Appends the ids, with no BOS or EOS. Fails if the text is not UTF-8, unless the tokens are bytes.
bool encoder_encode(Encoder *encoder, const char *text, size_t size, Tokens *tokens, Error *error);
