// The Tokenizer struct and its file readers, for use within io/tokenizer and io/chat.
#pragma once

#include <jansson.h>

#include "io/tokenizer/added_tokens.h"
#include "io/tokenizer/config_files.h"
#include "io/tokenizer/merges.h"
#include "io/tokenizer/pre_tokenizer.h"

#define ONLY_BPE "is not supported; Moxie reads byte-level BPE"
#define GENERIC_MODULE "tokenization_generic" // see export_class.c
#define GENERIC_FILE GENERIC_MODULE ".py"

enum { MAX_VOCABULARY_BYTES = 128 << 20, MAX_TOKEN_BYTES = 4096, MAX_ADDED_TOKENS = 1 << 18 };

typedef struct Tokenizer {
    // added[0] is matched first. added[1], the `normalized` tokens, is matched in what remains.
    AddedTokens added[2];
    PreTokenizer pre;
    Vocabulary vocabulary;
    Merges merges;
    bool applies_nfc;    // the text between the added[0] tokens is normalized to NFC
    bool ignores_merges; // a word that is in the vocabulary skips BPE
    bool is_bytes;
    int32_t bos, eos;
    Tokens prefix; // see tokenizer_prefix()

    ConfigFiles files;     // includes the vocabulary file, for saving
    bool is_rank_file;     // the vocabulary is a tiktoken file
    bool is_version_1;     // the files are read by the rules of data.version 1
    bool guesses_template; // an unknown chat template is guessed, as in data.version 1
} Tokenizer;

// These fill in the fields from `added` to `ignores_merges`. `path` is for messages.
bool tokenizer_read_json(Tokenizer *tokenizer, const char *text, const char *path,
                         const Notes *notes, Error *error);
bool tokenizer_read_ranks(Tokenizer *tokenizer, const char *text, const char *path,
                          const json_t *config, const Notes *notes, Error *error);

// Returns the text of a tokenizer.json for the byte tokenizer. The caller frees it.
char *bytes_as_json(void);

// Returns the config files' added tokens in order, as a new object keyed by text. `own` is the
// `added_tokens` list of tokenizer.json.
json_t *configured_tokens(const ConfigFiles *files, json_t *own);

// Finds BOS and EOS, and edits the config so that transformers will tokenize as Moxie does.
bool tokenizer_configure(Tokenizer *tokenizer, const char *path, const Notes *notes, Error *error);
