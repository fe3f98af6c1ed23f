#include "io/storage/segments.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

enum { VERSION = 1 };

// Passes `before` and the number after it. NULL, which it also takes, if they are not there.
static const char *after_number(const char *text, const char *before, int64_t *number) {
    if (!text || !starts_with(text, before))
        return NULL;
    text += strlen(before);
    const size_t digits = strspn(text, "0123456789");
    if (digits < 1 || digits > 12)
        return NULL;
    *number = strtoll(text, NULL, 10);
    return text + digits;
}

char *segment_path(const Segments *segments, const Segment *segment) {
    const LogFormat *format = segments->format;
    return string_format("%s/%sv%d.%010lld.steps-%012lld-%012lld%s", segments->folder,
                         format->prefix, VERSION, (long long)segment->serial,
                         (long long)segment->first, (long long)segment->last, format->suffix);
}

// A file of any other name is not ours, and is left alone.
static bool admit_name(Segments *segments, const char *name, Error *error) {
    const char *prefix = segments->format->prefix;
    Segment segment = {.bytes = -1};
    int64_t version = 0;
    const char *rest = starts_with(name, prefix) ? name + strlen(prefix) : NULL;
    rest = after_number(after_number(rest, "v", &version), ".", &segment.serial);
    if (rest && version > VERSION)
        return fail_input(error, "%s/%s needs a newer Moxie", segments->folder, name);
    if (!after_number(after_number(rest, ".steps-", &segment.first), "-", &segment.last))
        return true;
    char *path = segment_path(segments, &segment);
    if (strcmp(strrchr(path, '/') + 1, name) == 0 && segment.first > 0)
        segments_admit(segments, segment);
    free(path);
    return true;
}

bool segments_list(Segments *segments, const LogFormat *format, const char *run, Error *error) {
    *segments = (Segments){format, string_format("%s/%s", run, format->folder), .next_serial = 1};
    // A bucket that fails to answer must not pass for an empty one.
    bool exists;
    if (!path_find(segments->folder, &exists, error))
        return false;
    if (!exists || path_is_file(segments->folder))
        return true;
    StringList names;
    bool ok = folder_list(segments->folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = admit_name(segments, names.items[i], error);
    string_list_free(&names);
    return ok;
}

void segments_free(Segments *segments) {
    free(segments->folder);
    free(segments->items);
    *segments = (Segments){0};
}

Segment segments_next(Segments *segments, int64_t first, int64_t last) {
    return (Segment){segments->next_serial++, first, last, .bytes = -1};
}

void segments_admit(Segments *segments, Segment segment) {
    for (size_t i = segments->count; i-- && segments->items[i].replaced_from > segment.first;)
        segments->items[i].replaced_from = segment.first;
    segment.replaced_from = INT64_MAX;
    segments->items = reallocate(segments->items, segments->count + 1, sizeof segment);
    segments->items[segments->count++] = segment;
    segments->next_serial = max_i64(segments->next_serial, segment.serial + 1);
}

int64_t segments_last_step(const Segments *segments) {
    return segments->count ? segments->items[segments->count - 1].last : 0;
}

bool segments_have_every_step(const Segments *segments) {
    int64_t reached = 0;
    for (size_t i = 0; i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        if (segment_is_replaced(segment))
            continue;
        if (segment->first != reached + 1)
            return false;
        reached = segment_end(segment);
    }
    return true;
}

static bool fail_to_read(SegmentReader *reader, Error *error) {
    const char *reason = strerror(errno);
    char *path = segment_path(reader->segments, &reader->segments->items[reader->index]);
    error_set(error, ERROR_RUN, "cannot read %s: %s", path, reason);
    free(path);
    reader->failed = true;
    return false;
}

bool segment_reader_next(SegmentReader *reader, Record *record, Error *error) {
    const Segments *segments = reader->segments;
    for (; reader->index < segments->count; reader->index++) {
        const Segment *segment = &segments->items[reader->index];
        const int64_t first = max_i64(reader->first, segment->first),
                      last = min_i64(reader->last, segment_end(segment));
        if (first > last)
            continue;
        if (!reader->stream) {
            char *path = segment_path(segments, segment);
            reader->stream = fopen(path, "re");
            free(path);
        }
        if (!reader->stream)
            return fail_to_read(reader, error);
        while (segments->format->read(reader->stream, record) && record->step <= last) {
            if (record->step >= first)
                return true;
        }
        if (ferror(reader->stream))
            return fail_to_read(reader, error);
        segment_reader_close(reader);
    }
    return false;
}

void segment_reader_close(SegmentReader *reader) {
    if (reader->stream)
        fclose(reader->stream);
    reader->stream = NULL;
}
