// The layout of Megatron's .idx file, which is little-endian and unaligned. Its .bin is only
// tokens.
#pragma once

#include <stdint.h>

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
    uint64_t sequences, marks;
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
