// SHA-256, SHA-1 and HMAC-SHA-256 from Nettle, with results that can be passed by value.
#pragma once

#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <nettle/version.h>
#include <stdbool.h>

// Calls one of Nettle's digest functions. Before Nettle 4, they took the digest's size as an
// argument.
#if NETTLE_VERSION_MAJOR < 4
#define FINISH_DIGEST(function, state, size, out) function(state, size, out)
#else
#define FINISH_DIGEST(function, state, size, out) function(state, out)
#endif

typedef struct {
    bool is_sha1;
    struct sha1_ctx sha1;
    struct sha256_ctx sha256;
} Sha;

typedef struct {
    char text[2 * SHA256_DIGEST_SIZE + 1]; // in lower-case hexadecimal
} Digest;

Sha sha1_begin(void);
Sha sha1_begin_git_blob(int64_t size); // starts Git's object hash for a file of `size` bytes
Sha sha256_begin(void);
void sha_add(Sha *hash, const void *data, size_t size);
Digest sha_digest(Sha hash);

typedef struct {
    uint8_t bytes[SHA256_DIGEST_SIZE];
} Mac;

Mac hmac_sha256(const void *key, size_t key_size, const void *data, size_t size);

// Compares in constant time.
bool macs_equal(Mac a, Mac b);
