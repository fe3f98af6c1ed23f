// libFuzzer's entry points. MOXIE_READER names the reader, and TMPDIR is where inputs are unpacked.
#include <ctype.h>
#include <unistd.h>

#include "fuzz/fuzz.h"
#include "support/check.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const Reader *reader;
    static void *folder;
    if (!reader) {
        const char *name = getenv("MOXIE_READER");
        for (reader = READERS; reader->name && name && strcmp(reader->name, name) != 0;)
            reader++;
        REQUIRE(name && reader->name && enter_scratch_folder(&folder) == 0);
    }
    reader_try(reader, data, size, &(Error){0});
    return 0;
}

static bool is_in_value(uint8_t c) {
    return isalnum(c) || c == '.' || c == '_' || c == '-';
}

// Half of the positions are near an end of a file, where its headers and metadata are.
static size_t draw_place(const uint8_t *data, size_t size, uint64_t *counter) {
    const int64_t last = (int64_t)size - 1, place = draw(counter, 0, last);
    const uint8_t *next = memmem(data + place, size - (size_t)place, "\n>>> ", 5);
    const int64_t near = (next ? next - data : 0) + draw(counter, -100, 400);
    return (size_t)(draw(counter, 0, 1) ? place : max_i64(0, min_i64(near, last)));
}

// Most inputs are JSON or YAML, which a random change of a byte usually breaks. So half of the
// mutations replace a number or a string with an edge case, or delete a line.
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed) {
    static const char *const VALUES[] = {"0",
                                         "1",
                                         "2",
                                         "3",
                                         "-1",
                                         "7",
                                         "64",
                                         "255",
                                         "256",
                                         "1023",
                                         "4096",
                                         "65536",
                                         "1048576",
                                         "16777216",
                                         "2147483647",
                                         "2147483648",
                                         "4294967296",
                                         "72057594037927936",
                                         "9223372036854775807",
                                         "-9223372036854775808",
                                         "0.5",
                                         "1e-320",
                                         "1e38",
                                         "1e308",
                                         "null",
                                         "true",
                                         "false",
                                         "\"\"",
                                         "\"../x\"",
                                         "\"\\u0000\"",
                                         "\"\\n\"",
                                         "\"%s%n\"",
                                         "[]",
                                         "[[]]",
                                         "[0]",
                                         "{}"};
    uint64_t counter = (uint64_t)seed << 8;
    const int64_t kind = draw(&counter, 0, 15);
    if (!size || kind < 8)
        return LLVMFuzzerMutate(data, size, room);
    size_t first = draw_place(data, size, &counter);
    while (first < size && (kind == 8   ? data[first] != '\n'
                            : kind < 11 ? data[first] != '"'
                                        : !isdigit(data[first])))
        first++;
    size_t end = first + (first < size);
    while (end < size && (kind == 8 ? data[end] != '\n' : is_in_value(data[end])))
        end++;
    end += kind > 8 && kind < 11 && end < size && data[end] == '"';
    const char *value = kind == 8 ? "" : VALUES[draw(&counter, 0, COUNT_OF(VALUES) - 1)];
    const size_t length = strlen(value), changed = size - (end - first) + length;
    if (first == size || changed > room)
        return LLVMFuzzerMutate(data, size, room);
    memmove(data + first + length, data + end, size - end);
    for (size_t i = 0; i < length; i++)
        data[first + i] = (uint8_t)value[i];
    return changed;
}
