#include "io/tokenizer/spelling.h"

// Bytes 0 to 32, 127 to 160 and 173 do not print, so characters from U+0100 on stand for them.
enum { FOR_0 = 0x100, FOR_127 = FOR_0 + 33, FOR_173 = FOR_127 + 34 };

static uint32_t character_of(uint32_t byte) {
    if (byte <= 32)
        return FOR_0 + byte;
    if (byte >= 127 && byte <= 160)
        return FOR_127 + byte - 127;
    return byte == 173 ? FOR_173 : byte;
}

static uint8_t byte_of(uint32_t character) {
    if (character >= FOR_173)
        return 173;
    return (uint8_t)(character >= FOR_127 ? character - FOR_127 + 127 : character);
}

void spell_byte(uint8_t byte, char text[static 3]) {
    const uint32_t character = character_of(byte);
    const bool is_ascii = character < 0x80;
    text[0] = (char)(is_ascii ? character : 0xC0 | character >> 6);
    text[1] = (char)(is_ascii ? 0 : 0x80 | (character & 0x3F));
    text[2] = '\0';
}

bool unspell(const char *text, size_t size, char *bytes, size_t *count) {
    *count = 0;
    for (size_t i = 0; i < size; i++) {
        uint32_t character = (uint8_t)text[i];
        if (character >= 0x80) {
            if (character >= 0xE0 || ++i == size)
                return false;
            character = (character & 0x1F) << 6 | ((uint8_t)text[i] & 0x3F);
        }
        const uint8_t byte = byte_of(character);
        if (character_of(byte) != character)
            return false;
        bytes[(*count)++] = (char)byte;
    }
    return true;
}
