#include "io/tokenizer/alphabet.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

enum { ASCII_END = 0x80 };

static bool are_equivalent(const Regex *patterns, size_t count, uint32_t a, uint32_t b) {
    for (const Regex *pattern = patterns; pattern < patterns + count; pattern++) {
        for (size_t i = 0; i < pattern->set_count; i++) {
            if (character_set_has(&pattern->sets[i], a) != character_set_has(&pattern->sets[i], b))
                return false;
        }
    }
    return true;
}

static uint32_t end_of_equivalent_run(const Regex *patterns, size_t count, uint32_t first) {
    int64_t end = CODE_POINT_END;
    for (const Regex *pattern = patterns; pattern < patterns + count; pattern++) {
        for (size_t i = 0; i < pattern->set_count; i++)
            end = min_i64(end, character_set_next_edge(&pattern->sets[i], first));
    }
    return (uint32_t)end;
}

bool alphabet_create(Alphabet *alphabet, const Regex *patterns, size_t count, Error *error) {
    *alphabet = (Alphabet){.symbols = allocate(CODE_POINT_END, 1), .size = ASCII_END};
    for (uint32_t character = 0; character < ASCII_END; character++)
        alphabet->examples[character] = alphabet->symbols[character] = (uint8_t)character;
    for (uint32_t first = ASCII_END, end; first < CODE_POINT_END; first = end) {
        int symbol = ASCII_END;
        while (symbol < alphabet->size &&
               !are_equivalent(patterns, count, first, alphabet->examples[symbol]))
            symbol++;
        if (symbol > UINT8_MAX)
            return fail_input(error, "the patterns distinguish over 128 classes of non-ASCII "
                                     "characters, which is not supported");
        if (symbol == alphabet->size)
            alphabet->examples[alphabet->size++] = first;
        end = end_of_equivalent_run(patterns, count, first);
        memset(alphabet->symbols + first, symbol, end - first);
    }
    return true;
}

void alphabet_free(Alphabet *alphabet) {
    free(alphabet->symbols);
    *alphabet = (Alphabet){0};
}

static char *write_class(const Alphabet *alphabet, const CharacterSet *set, char *out) {
    char *end = stpcpy(out, "[");
    for (int symbol = 0; symbol < alphabet->size; symbol++) {
        if (character_set_has(set, alphabet->examples[symbol]))
            end += sprintf(end, "\\x%02x", symbol);
    }
    return end == out + 1 ? stpcpy(out, "[^\\x00-\\xff]") : stpcpy(end, "]");
}

char *alphabet_write_pattern(const Alphabet *alphabet, const Regex *pattern) {
    enum { MAX_CLASS_BYTES = 256 * 4 + 2 };
    char *text = allocate(strlen(pattern->skeleton) + pattern->set_count * MAX_CLASS_BYTES + 1, 1);
    char *end = text;
    const CharacterSet *set = pattern->sets;
    for (const char *at = pattern->skeleton; *at; at++)
        end = *at == SET_MARK ? write_class(alphabet, set++, end) : mempcpy(end, at, 1);
    return text;
}

size_t alphabet_write_text(const Alphabet *alphabet, const char *text, size_t size,
                           uint8_t *symbols, size_t *count) {
    size_t read = 0, written = 0;
    while (read < size) {
        if (size - read >= 8 && are_ascii(text + read)) {
            memcpy(symbols + written, text + read, 8);
            read += 8;
            written += 8;
            continue;
        }
        uint32_t character;
        const size_t character_size = utf8_read(text + read, size - read, &character);
        if (!character_size)
            break;
        symbols[written++] = alphabet->symbols[character];
        read += character_size;
    }
    *count = written;
    return read;
}
