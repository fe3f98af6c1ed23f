#include "base/sha.h"

#include <stdio.h>
#include <string.h>

// The fractions of the cube roots of the first 64 primes.
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static inline uint32_t rotate(uint32_t x, int bits) {
    return x >> bits | x << (32 - bits);
}

static inline void read_words(uint32_t w[16], const uint8_t *block) {
    for (int t = 0; t < 16; t++, block += 4)
        w[t] = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 |
               block[3];
}

static void compress_sha1(uint32_t state[8], const uint8_t *block) {
    uint32_t w[80], v[5];
    memcpy(v, state, sizeof v);
    read_words(w, block);
    for (int t = 0; t < 80; t++) {
        if (t >= 16)
            w[t] = rotate(w[t - 3] ^ w[t - 8] ^ w[t - 14] ^ w[t - 16], 31);
        const uint32_t b = v[1], c = v[2], d = v[3];
        const uint32_t mixed = t < 20   ? (d ^ (b & (c ^ d))) + 0x5a827999
                               : t < 40 ? (b ^ c ^ d) + 0x6ed9eba1
                               : t < 60 ? ((b & c) | (d & (b | c))) + 0x8f1bbcdc
                                        : (b ^ c ^ d) + 0xca62c1d6;
        const uint32_t next[5] = {rotate(v[0], 27) + mixed + v[4] + w[t], v[0], rotate(b, 2), c, d};
        memcpy(v, next, sizeof v);
    }
    for (int i = 0; i < 5; i++)
        state[i] += v[i];
}

// Unrolled, the variables take turns in their roles and nothing is moved.
static void compress_sha256(uint32_t state[8], const uint8_t *block) {
    uint32_t w[16], v[8];
    memcpy(v, state, sizeof v);
    read_words(w, block);
#pragma GCC unroll 64
    for (unsigned t = 0; t < 64; t++) {
        if (t >= 16) {
            const uint32_t x = w[(t - 15) % 16], y = w[(t - 2) % 16];
            w[t % 16] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(t - 7) % 16] +
                         (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
        }
        const uint32_t a = v[(0 - t) % 8], b = v[(1 - t) % 8], c = v[(2 - t) % 8];
        const uint32_t e = v[(4 - t) % 8], f = v[(5 - t) % 8], g = v[(6 - t) % 8];
        uint32_t *d = &v[(3 - t) % 8], *h = &v[(7 - t) % 8];
        *h += (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
              ROUND_CONSTANTS[t] + w[t % 16];
        *d += *h;
        *h += (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
    }
    for (int i = 0; i < 8; i++)
        state[i] += v[i];
}

Sha sha1_begin(void) {
    return (Sha){5, {0x67452301, 0xefcdab89, 0x98badcfe, 0x10325476, 0xc3d2e1f0}};
}

Sha sha1_begin_git_blob(int64_t size) {
    char header[32];
    const int length = snprintf(header, sizeof header, "blob %lld", (long long)size);
    Sha hash = sha1_begin();
    sha_add(&hash, header, (size_t)length + 1);
    return hash;
}

// The fractions of the square roots of the first eight primes.
Sha sha256_begin(void) {
    return (Sha){8,
                 {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                  0x1f83d9ab, 0x5be0cd19}};
}

void sha_add(Sha *hash, const void *data, size_t size) {
    for (const uint8_t *bytes = data; size;) {
        const size_t held = hash->size % 64, count = size < 64 - held ? size : 64 - held;
        if (count < 64)
            memcpy(hash->block + held, bytes, count);
        if (held + count == 64)
            (hash->words == 8 ? compress_sha256 : compress_sha1)(hash->state,
                                                                 held ? hash->block : bytes);
        hash->size += count;
        bytes += count;
        size -= count;
    }
}

static Sha padded(Sha hash) {
    const uint64_t bits = hash.size * 8;
    sha_add(&hash, &(uint8_t){0x80}, 1);
    while (hash.size % 64 != 56)
        sha_add(&hash, &(uint8_t){0}, 1);
    for (int shift = 56; shift >= 0; shift -= 8)
        sha_add(&hash, &(uint8_t){(uint8_t)(bits >> shift)}, 1);
    return hash;
}

Digest sha_digest(Sha hash) {
    hash = padded(hash);
    Digest digest = {0};
    for (size_t i = 0; i < hash.words; i++)
        snprintf(digest.text + 8 * i, 9, "%08x", hash.state[i]);
    return digest;
}

static Mac sha256_of_two(const void *first, size_t first_size, const void *second, size_t size) {
    Sha hash = sha256_begin();
    sha_add(&hash, first, first_size);
    sha_add(&hash, second, size);
    hash = padded(hash);
    Mac mac;
    for (size_t i = 0; i < sizeof mac.bytes; i++)
        mac.bytes[i] = (uint8_t)(hash.state[i / 4] >> (24 - 8 * (i % 4)));
    return mac;
}

Mac hmac_sha256(const void *key, size_t key_size, const void *data, size_t size) {
    uint8_t inner[64] = {0}, outer[64];
    if (key_size > sizeof inner)
        memcpy(inner, sha256_of_two(key, key_size, NULL, 0).bytes, sizeof(Mac));
    else
        memcpy(inner, key, key_size);
    for (size_t i = 0; i < sizeof inner; i++) {
        outer[i] = inner[i] ^ 0x5c;
        inner[i] ^= 0x36;
    }
    const Mac first = sha256_of_two(inner, sizeof inner, data, size);
    return sha256_of_two(outer, sizeof outer, &first, sizeof first);
}

bool macs_equal(Mac a, Mac b) {
    volatile int difference = 0;
    for (size_t i = 0; i < sizeof a.bytes; i++)
        difference |= a.bytes[i] ^ b.bytes[i];
    return !difference;
}
