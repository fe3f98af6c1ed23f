// Decodes and validates UTF-8.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { CODE_POINT_END = 0x110000 };

// The size of a character, from its first byte.
static inline size_t utf8_size(uint8_t first) {
    return (size_t)1 + (first >= 0xC0) + (first >= 0xE0) + (first >= 0xF0);
}

// Decodes the first character of `text`, which has `available` bytes and must not be empty. Returns
// the character's size in bytes, or 0 if the bytes are not valid UTF-8.
static inline size_t utf8_read(const char *text, size_t available, uint32_t *character) {
    // The smallest code point for each size. A smaller value is an overlong encoding, and is
    // invalid.
    static const uint32_t MIN_VALUE[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t first = (uint8_t)text[0];
    const size_t size = utf8_size(first);
    *character = first;
    if (size == 1)
        return first < 0x80;
    if (size > available)
        return 0;
    uint32_t value = first & 0xFFu >> size;
    for (size_t i = 1; i < size; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        value = value << 6 | (text[i] & 0x3F);
    }
    *character = value;
    const bool is_surrogate = value >= 0xD800 && value < 0xE000;
    return value >= MIN_VALUE[size] && value < CODE_POINT_END && !is_surrogate ? size : 0;
}

// Returns whether all eight bytes are ASCII.
static inline bool are_ascii(const char bytes[static 8]) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return (word & 0x8080808080808080) == 0;
}
