#include "support/event_files.h"

#include <sys/stat.h>

typedef struct {
    const uint8_t *at, *end;
} Span;

static uint32_t crc32c(const uint8_t *bytes, size_t size) {
    static uint32_t table[256];
    for (uint32_t byte = 0; !table[255] && byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc & 1 ? crc >> 1 ^ 0x82f63b78 : crc >> 1;
        table[byte] = crc;
    }
    uint32_t crc = UINT32_MAX;
    while (size--)
        crc = crc >> 8 ^ table[(crc ^ *bytes++) & 255];
    return ~crc;
}

static void assert_checksum_follows(const uint8_t *bytes, size_t size) {
    uint32_t masked;
    memcpy(&masked, bytes + size, sizeof masked);
    masked -= 0xa282ead8;
    assert_int_equal(masked << 15 | masked >> 17, crc32c(bytes, size));
}

static uint64_t take_varint(Span *span) {
    uint64_t value = 0;
    for (int shift = 0; span->at < span->end; shift += 7) {
        value |= (uint64_t)(*span->at & 127) << shift;
        if (*span->at++ < 128)
            break;
    }
    return value;
}

// Advances past the next field with that number, and returns its bytes. Their address is NULL if
// there is no such field.
static Span take_field(Span *message, uint64_t number) {
    while (message->at < message->end) {
        const uint64_t key = take_varint(message), wire = key & 7;
        const uint64_t size = wire == 2 ? take_varint(message) : wire == 1 ? 8 : wire == 5 ? 4 : 0;
        const uint8_t *start = message->at;
        assert_true(size <= (uint64_t)(message->end - start));
        message->at += size;
        if (!wire)
            take_varint(message);
        if (key >> 3 == number)
            return (Span){start, message->at};
    }
    return (Span){0};
}

static Span field_of(Span message, uint64_t number) {
    return take_field(&message, number);
}

enum { MAX_SHOWN = 4000 };

static void show_event(Series *series, Span event, const char *tag, PurgeRule purge_rule) {
    Span step_field = field_of(event, 2), summary = field_of(event, 5);
    const int64_t step = (int64_t)take_varint(&step_field);
    if (purge_rule == ON_SESSION_START && field_of(event, 7).at)
        series->count = min_i64(series->count, step - 1);
    for (Span value; (value = take_field(&summary, 1)).at;) {
        const Span name = field_of(value, 1), simple = field_of(value, 2);
        if (!name.at || !simple.at || (size_t)(name.end - name.at) != strlen(tag) ||
            memcmp(name.at, tag, strlen(tag)) != 0)
            continue;
        if (purge_rule == ON_EARLIER_STEP)
            series->count = min_i64(series->count, step - 1);
        // If earlier files were already removed there is a gap, until the merged file that replaces
        // them.
        for (assert_in_range(step, series->count + 1, MAX_SHOWN); series->count < step - 1;)
            series->values[series->count++] = INFINITY;
        float number;
        memcpy(&number, simple.at, sizeof number);
        series->values[series->count++] = number;
    }
}

static void show_file(Series *series, const char *path, const char *tag, PurgeRule purge_rule) {
    struct stat status;
    assert_int_equal(stat(path, &status), 0);
    int64_t size = 0;
    uint8_t *bytes =
        status.st_size ? (uint8_t *)file_read(path, 1 << 30, &size, &(Error){0}) : NULL;
    for (int64_t at = 0, length; bytes && at + 16 <= size; at += 16 + length) {
        assert_checksum_follows(bytes + at, 8);
        memcpy(&length, bytes + at, 8);
        if (at + 16 + length > size)
            break;
        const uint8_t *event = bytes + at + 12;
        assert_checksum_follows(event, (size_t)length);
        show_event(series, (Span){event, event + length}, tag, purge_rule);
    }
    free(bytes);
}

Series shown_series(const char *out, const char *tag, PurgeRule purge_rule) {
    assert_int_equal(crc32c((const uint8_t *)"123456789", 9), 0xe3069283); // CRC-32C's check value
    Series series = {keep(allocate(MAX_SHOWN, sizeof(double)))};
    StringList names;
    assert_ok(folder_list(text_of("%s/tensorboard", out), &names, &error));
    for (size_t i = 0; i < names.count; i++) {
        if (strstr(names.items[i], "tfevents"))
            show_file(&series, text_of("%s/tensorboard/%s", out, names.items[i]), tag, purge_rule);
    }
    string_list_free(&names);
    return series;
}
