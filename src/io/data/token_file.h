// Documents of tokens, mapped: a Megatron dataset, or a file whose bytes are its tokens.
#pragma once

#include "io/data/context.h"
#include "io/data/mapping.h"
#include "io/data/sidecar.h"

typedef struct {
    char *path; // for messages
    Mapping maps[FILE_SIDECAR];
    Mapping hold;    // of an entry of the cache; see cache_hold()
    Sidecar sidecar; // all zeros if there is none
    TokenType type;
    int64_t size, documents;
    int64_t largest_id; // 0 if the file was too large to look for it
    int64_t id_limit;
    int64_t *fault; // the place of the first id that was read and is not below the limit, or -1
    int64_t sequences, marks; // of the index
} TokenFile;

// Close it whether or not these succeed. A dataset is checked in full, unless the intake hurries.
bool token_file_open(TokenFile *file, DataContext *data_context, const char *prefix, Error *error);
bool token_file_open_bytes(TokenFile *file, const DataContext *data_context, const char *path,
                           Error *error);
void token_file_close(TokenFile *file);

// Against the model's vocabulary.
bool token_file_check_ids(const TokenFile *file, const DataContext *data_context, Error *error);

// An id that is out of range comes as 0, and from then on the check fails.
void token_file_read(const TokenFile *file, int64_t first, int64_t count, int32_t *ids);
bool token_file_check_reads(const TokenFile *file, Error *error);

// For a `document` up to the number that there are, whose start is the file's size.
int64_t token_file_document_start(const TokenFile *file, int64_t document);
