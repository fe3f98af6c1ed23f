// SHA-256 (FIPS 180-4), by which the hub names its large files.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint32_t state[8];
    uint8_t block[64];
    uint64_t size;
} Sha256;

typedef struct {
    char text[65]; // in lower-case hexadecimal
} Digest;

Sha256 sha256_begin(void);
void sha256_add(Sha256 *hash, const void *data, size_t size);
Digest sha256_digest(Sha256 hash);
