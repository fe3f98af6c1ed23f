// The files of an indexed dataset: Megatron's .bin (token ids) and .idx (index), and Moxie's .mask
// (loss mask) and .moxie.json (the sidecar, with metadata that Megatron's format cannot hold).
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

// The header of the .idx, which is little-endian and unaligned. Three arrays follow: sequence
// lengths in tokens (int32), sequence offsets in bytes (int64), and document boundaries (int64),
// which are each document's first sequence and finally the number of sequences.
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

// `type` must be an integer type.
static inline int64_t token_type_largest(TokenType type) {
    const bool is_signed = type != TOKEN_U8 && type != TOKEN_U16;
    return (int64_t)(UINT64_MAX >> (64 - 8 * token_type_size(type) + is_signed));
}

// Only conversations have a loss mask. It has one byte per token, which is MASK_TARGET if the token
// carries loss. A document's first token never does, so its byte is free to hold a flag. If a chat
// template rewrites earlier turns, one conversation is stored as several consecutive documents, and
// each of them but the first starts with MASK_CONTINUES.
enum { MASK_TARGET = 1, MASK_CONTINUES = 2 };
typedef enum { FILE_BIN, FILE_MASK, FILE_IDX, FILE_SIDECAR, FILE_KINDS } DatasetFile;

extern const char *const DATASET_EXTENSIONS[FILE_KINDS];

char *dataset_file_path(const char *prefix, DatasetFile file); // the caller frees it
bool dataset_file_exists(const char *prefix, DatasetFile file);

// Given a dataset's prefix or one of its files, returns the prefix, or NULL. The caller frees it.
char *dataset_file_prefix(const char *path);

// Whether `path` is a temporary file or a lock from writing a dataset.
bool dataset_file_is_temporary(const char *path);

typedef struct {
    char *tokenizer; // the tokenizer's name, for messages
    uint64_t tokenizer_fingerprint;
    char *chat;                       // the chat format's name, or NULL for documents
    int64_t empty_documents;          // how many were dropped
    uint64_t checksums[FILE_SIDECAR]; // XXH3 hashes of the other files
    int64_t *inputs;                  // documents per input; NULL in a version 1 sidecar
    size_t input_count;
    uint64_t chat_fingerprint; // 0 in a version 1 sidecar
} Sidecar;

// Free the sidecar even after a failure.
bool sidecar_read(Sidecar *sidecar, const char *prefix, Error *error);
bool sidecar_write(const Sidecar *sidecar, const char *prefix, mode_t mode, Error *error);
void sidecar_free(Sidecar *sidecar);
