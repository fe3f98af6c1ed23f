// Converts text to token ids and back, with byte-level BPE.
#pragma once

#include "io/hub/model_folder.h"
#include "io/tokenizer/vocabulary.h"

// A tokenizer is immutable once open, so threads may share it.
typedef struct Tokenizer Tokenizer;

// `name` is "bytes", a tokenizer.json, a tiktoken rank file, a folder that has one, a run's folder,
// or a model on the hub. Returns NULL on failure.
Tokenizer *tokenizer_open(const char *name, const Notes *notes, Error *error);
void tokenizer_close(Tokenizer *tokenizer);

// Opens a tokenizer for a value of the setting data.version. In version 1, the first release's
// behavior, the config files add no tokens and an unknown chat template is guessed.
Tokenizer *tokenizer_open_for(const char *name, int64_t data_version, const Notes *notes,
                              Error *error);

// Returns the data.version of the run in `folder`, or the newest version if it is not a run.
int64_t run_data_version(const char *folder);

int64_t tokenizer_size(const Tokenizer *tokenizer); // the largest id, plus one

// Whether each byte's id is its value, with no merges and no added tokens.
bool tokenizer_is_bytes(const Tokenizer *tokenizer);

// Returns a hash that is equal for tokenizers that give the same ids, whatever their file layout.
// Datasets store it, so the algorithm must never change.
uint64_t tokenizer_fingerprint(const Tokenizer *tokenizer);

// Returns the id of the added token with exactly that text, or NO_TOKEN.
int32_t tokenizer_added_token(const Tokenizer *tokenizer, const char *text);

// Returns the ids of all added tokens. The caller frees them.
Tokens tokenizer_added_ids(const Tokenizer *tokenizer);

// These return the ids that the config files name, or NO_TOKEN.
int32_t tokenizer_bos(const Tokenizer *tokenizer);
int32_t tokenizer_eos(const Tokenizer *tokenizer);

// Returns the special tokens that tokenizer.json's post-processor puts before a text, such as Llama
// 3's BOS. Most tokenizers have none. They are not part of the fingerprint.
const Tokens *tokenizer_prefix(const Tokenizer *tokenizer);

// Returns a token's bytes, which need not be whole characters. An unused id has size 0.
const char *tokenizer_text(const Tokenizer *tokenizer, int32_t id, size_t *size);

// Whether a file of that name is part of a tokenizer.
bool is_tokenizer_file(const char *name);

// Fails if chat templates already in `folder` would override a template that Moxie saves there.
bool tokenizer_check_destination(const char *folder, Error *error);

// Edits the config of the tokenizer in an export's `folder`, so that transformers gives Moxie's
// ids. It changes nothing if the folder has no tokenizer.json that Moxie can read.
bool tokenizer_export_class(const char *folder, bool is_for_qwen2, Error *error);

// One thread's state for encoding.
typedef struct Encoder Encoder;

Encoder *encoder_create(const Tokenizer *tokenizer);
void encoder_free(Encoder *encoder);
const Tokenizer *encoder_tokenizer(const Encoder *encoder);

// Appends the ids, with no BOS or EOS. Only the byte tokenizer accepts text that is not UTF-8.
bool encoder_encode(Encoder *encoder, const char *text, size_t size, Tokens *tokens, Error *error);
