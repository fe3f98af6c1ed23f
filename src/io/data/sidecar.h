// PREFIX.moxie.json: what Megatron's two files cannot say about a dataset.
#pragma once

#include <sys/types.h>

#include "base/util.h"

typedef enum {
    TOKEN_U8 = 1,
    TOKEN_I8,
    TOKEN_I16,
    TOKEN_I32,
    TOKEN_I64,
    TOKEN_F64,
    TOKEN_F32,
    TOKEN_U16
} TokenType;

#define INDEX_MAGIC "MMIDIDX\0"

// After it come each sequence's length in tokens (I32), then each one's offset in bytes (I64), and
// then the marks (I64): each document's first sequence, and at last the number of sequences.
typedef struct __attribute__((packed)) {
    char magic[sizeof INDEX_MAGIC];
    uint64_t version;
    uint8_t type;
    uint64_t sequences, boundaries;
} IndexHeader;

enum { INDEX_VERSION = 1 };

static inline int64_t token_type_size(TokenType type) {
    static const int64_t SIZES[] = {0, 1, 1, 2, 4, 8, 8, 4, 2};
    return SIZES[type];
}

// Of a type of integers.
static inline int64_t token_type_largest(TokenType type) {
    const bool is_signed = type != TOKEN_U8 && type != TOKEN_U16;
    return (int64_t)(UINT64_MAX >> (64 - 8 * token_type_size(type) + is_signed));
}

// The files of a dataset. Only conversations have a mask: a byte for each token, 1 if it is
// learned.
typedef enum { FILE_BIN, FILE_MASK, FILE_IDX, FILE_SIDECAR, FILE_KINDS } DatasetFile;

extern const char *const DATASET_EXTENSIONS[FILE_KINDS];

char *dataset_file_path(const char *prefix, DatasetFile file); // the caller frees it
bool dataset_file_exists(const char *prefix, DatasetFile file);

// The prefix of the dataset that `path` is a file or the prefix of, or NULL. The caller frees it.
char *dataset_file_prefix(const char *path);

// Whether it is left from writing a dataset.
bool dataset_file_is_temporary(const char *path);

typedef struct {
    char *tokenizer; // its name, for messages
    uint64_t tokenizer_fingerprint;
    char *chat;                       // the format's name; NULL for documents
    int64_t empty_documents;          // which were left out
    uint64_t checksums[FILE_SIDECAR]; // XXH3, of the other files
    int64_t *inputs;                  // the documents that each input gave; version 1 lists none
    size_t input_count;
} Sidecar;

// Free it whether or not this succeeds.
bool sidecar_read(Sidecar *sidecar, const char *prefix, Error *error);
bool sidecar_write(const Sidecar *sidecar, const char *prefix, mode_t mode, Error *error);
void sidecar_free(Sidecar *sidecar);
