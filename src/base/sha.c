#include "base/sha.h"

#include <nettle/base16.h>
#include <nettle/hmac.h>
#include <nettle/memops.h>
#include <stdio.h>

Sha sha1_begin(void) {
    Sha hash = {.is_sha1 = true};
    sha1_init(&hash.sha1);
    return hash;
}

Sha sha1_begin_git_blob(int64_t size) {
    Sha hash = sha1_begin();
    char header[32];
    sha_add(&hash, header,
            (size_t)snprintf(header, sizeof header, "blob %lld", (long long)size) + 1);
    return hash;
}

Sha sha256_begin(void) {
    Sha hash = {0};
    sha256_init(&hash.sha256);
    return hash;
}

void sha_add(Sha *hash, const void *data, size_t size) {
    if (hash->is_sha1)
        sha1_update(&hash->sha1, size, data);
    else
        sha256_update(&hash->sha256, size, data);
}

Digest sha_digest(Sha hash) {
    uint8_t bytes[SHA256_DIGEST_SIZE];
    if (hash.is_sha1)
        FINISH_DIGEST(sha1_digest, &hash.sha1, SHA1_DIGEST_SIZE, bytes);
    else
        FINISH_DIGEST(sha256_digest, &hash.sha256, SHA256_DIGEST_SIZE, bytes);
    Digest digest = {""};
    base16_encode_update(digest.text, hash.is_sha1 ? SHA1_DIGEST_SIZE : SHA256_DIGEST_SIZE, bytes);
    return digest;
}

Mac hmac_sha256(const void *key, size_t key_size, const void *data, size_t size) {
    struct hmac_sha256_ctx state;
    hmac_sha256_set_key(&state, key_size, key);
    hmac_sha256_update(&state, size, data);
    Mac mac;
    FINISH_DIGEST(hmac_sha256_digest, &state, sizeof mac.bytes, mac.bytes);
    return mac;
}

bool macs_equal(Mac a, Mac b) {
    return memeql_sec(a.bytes, b.bytes, sizeof a.bytes);
}
