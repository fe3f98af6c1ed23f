// Text to token ids and back, by byte-level BPE.
#pragma once

#include "io/hub/model_folder.h"
#include "io/tokenizer/vocabulary.h"

// It does not change once it is open, so threads may share it.
typedef struct Tokenizer Tokenizer;

// `name` is "bytes", a tokenizer.json, a tiktoken rank file, a folder that has one, a run's folder,
// or a model on the hub. Returns NULL on failure.
Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error);
void tokenizer_close(Tokenizer *tokenizer);

// The same under the rules of a data.version. In version 1, the config files add no tokens, and an
// unknown chat template is guessed at.
Tokenizer *tokenizer_open_for(const char *name, int64_t data_version, const Notes *notes,
                              Error *error);

// The data.version of the run in that folder. For anything else, it is the newest.
int64_t run_data_version(const char *folder);

int64_t tokenizer_size(const Tokenizer *tokenizer); // the largest id, plus one

// Whether each byte's id is its value, with no merges and no added tokens.
bool tokenizer_is_bytes(const Tokenizer *tokenizer);

// Equal for two tokenizers that give the same ids, however their files are laid out. Datasets store
// it, so it must never change.
uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer);

// The added token with exactly that text, or NO_TOKEN.
int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text);

// Those that its config files name, or NO_TOKEN.
int32_t tokenizer_bos(const Tokenizer *tokenizer);
int32_t tokenizer_eos(const Tokenizer *tokenizer);

// A token's bytes, which need not be whole characters. An id that has no token has none.
const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size);

// Whether a file of that name is part of a tokenizer.
bool is_tokenizer_file(const char *name);

// Refuses a folder in which something would hide the chat template that is saved there.
bool tokenizer_check_destination(const char *folder, Error *error);

// One thread's means of encoding.
typedef struct Encoder Encoder;

Encoder *encoder_create(const Tokenizer *tokenizer);
void encoder_free(Encoder *encoder);
const Tokenizer *encoder_tokenizer(const Encoder *encoder);

// Appends the ids, with no BOS or EOS. Fails if the text is not UTF-8, unless the tokens are bytes.
bool encoder_encode(Encoder *encoder, const char *text, size_t size, Tokens *tokens, Error *error);
