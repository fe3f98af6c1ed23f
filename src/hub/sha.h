// The hashes (FIPS 180-4) by which the hub names files: SHA-256 for large ones, and for the others
// the SHA-1 that Git gives them.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    size_t words; // of the state that are in use
    uint32_t state[8];
    uint8_t block[64];
    uint64_t size;
} Sha;

typedef struct {
    char text[65]; // in lower-case hexadecimal
} Digest;

Sha sha1_begin(void);
Sha sha1_begin_git_blob(int64_t size);
Sha sha256_begin(void);
void sha_add(Sha *hash, const void *data, size_t size);
Digest sha_digest(Sha hash);
