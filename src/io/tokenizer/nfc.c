#include "io/tokenizer/nfc.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "io/tokenizer/pattern.h"
#include "io/tokenizer/unicode_tables.h"

enum { MAX_DECOMPOSITION = 4 }; // the most code points that one character decomposes into

// The classes of UNICODE_NFC. Only text with an UNSTABLE character can change under NFC. A BASE
// character changes only together with the UNSTABLE characters that follow it.
typedef enum { INERT, BASE, UNSTABLE } NfcClass;

typedef struct {
    int32_t character, combining_class;
    size_t position;
} Mark;

struct Nfc {
    uint8_t *classes; // the NfcClass of each code point
    Bytes out, characters, marks;
};

static void set_class(uint8_t *classes, const char *label, NfcClass value) {
    const CharacterSet set = characters_labeled(UNICODE_NFC, label);
    for (size_t i = 0; i + 1 < set.count; i += 2)
        memset(classes + set.edges[i], (int)value, set.edges[i + 1] - set.edges[i]);
    free(set.edges);
}

Nfc *nfc_create(void) {
    Nfc *nfc = allocate(1, sizeof *nfc);
    nfc->classes = allocate(CODE_POINT_END, 1);
    set_class(nfc->classes, "Base", BASE);
    set_class(nfc->classes, "Unstable", UNSTABLE);
    return nfc;
}

void nfc_free(Nfc *nfc) {
    if (!nfc)
        return;
    bytes_free(&nfc->out);
    bytes_free(&nfc->characters);
    bytes_free(&nfc->marks);
    free(nfc->classes);
    free(nfc);
}

static int compare_marks(const void *left, const void *right) {
    const Mark *a = left, *b = right;
    return a->combining_class != b->combining_class ? a->combining_class - b->combining_class
                                                    : (a->position > b->position ? 1 : -1);
}

// Sorts each run of combining marks by combining class, keeping the order within a class.
// utf8proc's own sort takes quadratic time, which a long run of marks would turn into a hang.
static void order_marks(Nfc *nfc, int32_t *characters, size_t count) {
    Mark *marks = (Mark *)bytes_reserve(&nfc->marks, count * sizeof *marks);
    size_t run = 0;
    for (size_t i = 0; i <= count; i++) {
        const int combining_class =
            i < count ? utf8proc_get_property(characters[i])->combining_class : 0;
        if (combining_class) {
            marks[run++] = (Mark){characters[i], combining_class, i};
            continue;
        }
        if (run > 1)
            qsort(marks, run, sizeof *marks, compare_marks);
        for (size_t j = 0; j < run; j++)
            characters[i - run + j] = marks[j].character;
        run = 0;
    }
}

// Appends the NFC form of a segment, which must be valid UTF-8, to nfc->out.
static void append_normalized(Nfc *nfc, const char *segment, const char *end) {
    const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
    // The spare element is for the NUL that utf8proc_reencode() appends.
    const size_t capacity = (size_t)(end - segment) * MAX_DECOMPOSITION + 1;
    int32_t *characters = (int32_t *)bytes_reserve(&nfc->characters, capacity * sizeof(int32_t));
    utf8proc_ssize_t count = 0;
    while (segment < end) {
        uint32_t character;
        segment += utf8_read(segment, (size_t)(end - segment), &character);
        count += utf8proc_decompose_char((int32_t)character, characters + count, MAX_DECOMPOSITION,
                                         options, NULL);
    }
    order_marks(nfc, characters, (size_t)count);
    bytes_append(&nfc->out, characters, (size_t)utf8proc_reencode(characters, count, options));
}

// A segment is a run of UNSTABLE characters, with the BASE character before it if there is one.
// Each segment is normalized separately, and the text between segments is copied.
const char *nfc_normalize(Nfc *nfc, const char *text, size_t *size) {
    const char *end = text + *size, *copied = text, *segment = text;
    bool is_unstable = false; // whether the text from `segment` to `at` has an UNSTABLE character
    nfc->out.size = 0;
    for (const char *at = text; at < end || is_unstable;) {
        while (!is_unstable && end - at > 8 && are_ascii(at + 1) && (uint8_t)*at < 0x80)
            segment = at += 8;
        uint32_t character = 0; // the end of the text acts as an INERT character
        const size_t length = at < end ? utf8_read(at, (size_t)(end - at), &character) : 0;
        if (at < end && !length)
            return text;
        const NfcClass current = nfc->classes[character];
        if (is_unstable && current != UNSTABLE) {
            bytes_append(&nfc->out, copied, (size_t)(segment - copied));
            append_normalized(nfc, segment, at);
            copied = at;
        }
        is_unstable = current == UNSTABLE;
        if (!is_unstable)
            segment = current == BASE ? at : at + length;
        at += length;
    }
    if (copied == text)
        return text;
    bytes_append(&nfc->out, copied, (size_t)(end - copied));
    *size = nfc->out.size;
    return nfc->out.data;
}
