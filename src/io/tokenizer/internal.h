// What a tokenizer is made of, for the files that read, write and run one.
#pragma once

#include <jansson.h>

#include "io/tokenizer/added_tokens.h"
#include "io/tokenizer/config_files.h"
#include "io/tokenizer/merges.h"
#include "io/tokenizer/pre_tokenizer.h"

#define ONLY_BPE "is not supported; Moxie reads byte-level BPE"

enum { MAX_VOCABULARY_BYTES = 128 << 20, MAX_TOKEN_BYTES = 4096, MAX_ADDED_TOKENS = 1 << 18 };

typedef struct Tokenizer {
    // The second are those marked `normalized`, which are sought only between the first.
    AddedTokens added[2];
    PreTokenizer pre;
    Vocabulary vocabulary;
    Merges merges;
    bool ignores_merges; // for a word that is a token already
    bool is_bytes;
    int32_t bos, eos;

    ConfigFiles files; // with the vocabulary's own among those to be saved
    bool is_rank_file;
    bool is_version_1;     // its files are read as under data.version 1
    bool guesses_template; // as data.version 1 does
} Tokenizer;

// Each fills in an empty tokenizer, up to `ignores_merges`. `path` is for messages.
bool tokenizer_read_json(Tokenizer *tokenizer, const char *text, const char *path,
                         const Notes *notes, Error *error);
bool tokenizer_read_ranks(Tokenizer *tokenizer, const char *text, const char *path,
                          const json_t *config, const Notes *notes, Error *error);

// The tokenizer.json of bytes. The caller frees it.
char *bytes_as_json(void);

// The added tokens that the config files give, in order and by their texts, as a new object. `own`
// is the list in the tokenizer.json.
json_t *configured_tokens(const ConfigFiles *files, json_t *own);

// Finds BOS and EOS, and changes the config where transformers would not read it as we do.
bool tokenizer_configure(Tokenizer *tokenizer, const char *path, const Notes *notes, Error *error);
