// SHA-256 and SHA-1 (FIPS 180-4), by which the hub names files, and HMAC-SHA-256 (RFC 2104).
#pragma once

#include <stdbool.h>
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

typedef struct {
    uint8_t bytes[32];
} Mac;

Mac hmac_sha256(const void *key, size_t key_size, const void *data, size_t size);

// Its time does not tell where they differ.
bool macs_equal(Mac a, Mac b);
