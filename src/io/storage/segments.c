#include "io/storage/segments.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/text.h"

enum { VERSION = 1 };

bool log_truncate(const LogFormat *format, const char *path, int64_t last_step, Error *error) {
    FILE *stream = fopen(path, "r+e");
    if (!stream)
        return errno == ENOENT || fail_input(error, "cannot write %s: %s", path, strerror(errno));
    Record record = {0};
    int64_t read = 0, kept = 0;
    while (last_step && format->read(stream, &record) && record.step <= last_step) {
        read += (int64_t)record.bytes.size;
        if (record.step)
            kept = read;
    }
    const bool ok = (!ferror(stream) && ftruncate(fileno(stream), kept) == 0) ||
                    fail_input(error, "cannot write %s: %s", path, strerror(errno));
    bytes_free(&record.bytes);
    fclose(stream);
    return ok;
}

// Parses the prefix `before` followed by a number, and returns the rest of the text. Returns NULL
// if the text does not match, or is NULL.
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
    if (segments->path_of)
        return segments->path_of(segments, segment);
    const LogFormat *format = segments->format;
    return string_format("%s/%sv%d.%010lld.steps-%012lld-%012lld%s", segments->folder,
                         format->prefix, VERSION, (long long)segment->serial,
                         (long long)segment->first, (long long)segment->last, format->suffix);
}

// Returns whether later segments have replaced all of this segment's steps.
static bool is_replaced(const Segment *segment) {
    return segment->replaced_from <= segment->first;
}

// Appends the segment to the list, and records in the earlier segments that it replaces their steps
// from `segment.first` on.
static void register_segment(Segments *segments, Segment segment) {
    for (size_t i = segments->count; i-- && segments->items[i].replaced_from > segment.first;)
        segments->items[i].replaced_from = segment.first;
    segment.replaced_from = INT64_MAX;
    segments->items = reallocate(segments->items, segments->count + 1, sizeof segment);
    segments->items[segments->count++] = segment;
    segments->next_serial = max_i64(segments->next_serial, segment.serial + 1);
}

// Adds the file to `segments` if it has a segment's name. Other files are ignored.
static bool register_file(Segments *segments, const char *name, Error *error) {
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
    if (strcmp(last_component(path), name) == 0 && segment.first > 0)
        register_segment(segments, segment);
    free(path);
    return true;
}

bool segments_list(Segments *segments, const LogFormat *format, const char *run, Error *error) {
    *segments = (Segments){format, string_format("%s/%s", run, format->folder), .next_serial = 1};
    // A bucket that fails to answer must not be mistaken for an empty one.
    bool exists;
    if (!path_find(segments->folder, &exists, error))
        return false;
    if (!exists || path_is_file(segments->folder))
        return true;
    StringList names;
    bool ok = folder_list(segments->folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = register_file(segments, names.items[i], error);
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

int64_t segments_last_step(const Segments *segments) {
    return segments->count ? segments->items[segments->count - 1].last : 0;
}

bool segments_have_every_step(const Segments *segments) {
    int64_t reached = 0;
    for (size_t i = 0; i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        if (is_replaced(segment))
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

enum { MERGE_RATIO = 8, MAX_MERGED_BYTES = 4 << 20, WRITE_BYTES = 1 << 16 };

#define UNFINISHED "unfinished-"

// A segment that is being written. If the writer is killed, a partial file is left behind, even on
// a bucket. The segment therefore has a temporary name until it is complete.
typedef struct {
    Lease *lease;
    AtomicFile file;
    Bytes waiting;   // buffered bytes that have not been written yet
    int64_t size;    // the bytes written so far
    Segment segment; // set by begin_segment()
} SegmentOutput;

static bool output_drain(SegmentOutput *output, Error *error) {
    const int64_t at = output->size, size = (int64_t)output->waiting.size;
    output->size += size;
    output->waiting.size = 0;
    return file_write_at(output->file.fd, output->file.path, at, output->waiting.data, size, error);
}

static bool output_add(SegmentOutput *output, const Bytes *bytes, Error *error) {
    bytes_append(&output->waiting, bytes->data, bytes->size);
    return output->waiting.size < WRITE_BYTES || output_drain(output, error);
}

static bool output_copy(SegmentOutput *output, SegmentReader reader, Error *error) {
    Record record = {0};
    bool ok = true;
    while (ok && segment_reader_next(&reader, &record, error))
        ok = output_add(output, &record.bytes, error);
    segment_reader_close(&reader);
    bytes_free(&record.bytes);
    return ok && !reader.failed;
}

static bool output_open(SegmentOutput *output, const Segments *segments, const char *path,
                        Error *error) {
    *output = (SegmentOutput){segments->lease};
    return lease_check(output->lease, error) &&
           (segments->path_of ? atomic_file_open_in_place : atomic_file_open)(&output->file, path,
                                                                              error);
}

// Closes the file, and if `ok`, renames it to its final name. A writer could stall between the
// lease check and the rename, and lose the lease meanwhile. That is safe: the next holder of the
// lease first removes all unfinished files, so the late rename fails.
static bool output_close(SegmentOutput *output, bool ok, Error *error) {
    ok = ok && output_drain(output, error) && atomic_file_sync(&output->file, error) &&
         lease_check(output->lease, error) && atomic_file_commit(&output->file, error);
    atomic_file_close(&output->file);
    bytes_free(&output->waiting);
    return ok;
}

// Opens a new segment under a temporary name. That name does not include the log's prefix, because
// TensorBoard reads any file with "tfevents" in its name.
static bool begin_segment(SegmentOutput *output, Segments *segments, int64_t first, int64_t last,
                          Error *error) {
    const Segment segment = segments_next(segments, first, last);
    char *name = segments->path_of ? segment_path(segments, &segment)
                                   : string_format("%s/" UNFINISHED "%lld", segments->folder,
                                                   (long long)segment.serial);
    const bool ok = output_open(output, segments, name, error);
    free(name);
    // Committing the file renames it to `file.path`, so set that to the segment's final name.
    free(output->file.path);
    output->file.path = segment_path(segments, &segment);
    output->segment = segment;
    if (segments->format->add_file_header)
        segments->format->add_file_header(&output->waiting, first);
    return ok;
}

// Finishes the segment and adds it to the list. A write that is reported to have failed may still
// have created the file. That does no harm, because the next attempt has a higher serial number and
// replaces it.
static bool end_segment(SegmentOutput *output, Segments *segments, bool ok, Error *error) {
    if (!output_close(output, ok, error))
        return false;
    output->segment.bytes = output->size;
    register_segment(segments, output->segment);
    return true;
}

bool segments_prepare(Segments *segments, Error *error) {
    StringList names = {0};
    bool ok =
        folder_create(segments->folder, error) && folder_list(segments->folder, &names, error);
    for (size_t i = 0; ok && i < names.count; i++) {
        if (starts_with(names.items[i], UNFINISHED))
            ok = lease_check(segments->lease, error) &&
                 file_remove(segments->folder, names.items[i], error);
    }
    string_list_free(&names);
    return ok;
}

bool segments_add(Segments *segments, const Bytes *records, int64_t first, int64_t last,
                  Error *error) {
    SegmentOutput output;
    const bool ok =
        begin_segment(&output, segments, first, last, error) && output_add(&output, records, error);
    return end_segment(&output, segments, ok, error);
}

bool segments_import(Segments *segments, const char *path, int64_t last, Error *error) {
    FILE *stream = fopen(path, "re");
    if (!stream)
        return fail_run(error, "cannot read %s: %s", path, strerror(errno));
    SegmentOutput output;
    Record record = {0};
    bool ok = begin_segment(&output, segments, 1, last, error);
    while (ok && segments->format->read(stream, &record) && record.step <= last)
        ok = !record.step || output_add(&output, &record.bytes, error);
    if (ok && ferror(stream))
        ok = fail_run(error, "cannot read %s: %s", path, strerror(errno));
    bytes_free(&record.bytes);
    fclose(stream);
    return end_segment(&output, segments, ok, error);
}

bool segments_export(const Segments *segments, const char *path, Error *error) {
    SegmentOutput output;
    const bool ok = output_open(&output, segments, path, error) &&
                    output_copy(&output, (SegmentReader){segments, 1, OPEN_END}, error);
    return output_close(&output, ok, error);
}

// Copies steps `first` to `last` into one new segment. The log then ends at step `last`.
static bool rewrite(Segments *segments, int64_t first, int64_t last, Error *error) {
    SegmentOutput output;
    const bool ok = begin_segment(&output, segments, first, last, error) &&
                    output_copy(&output, (SegmentReader){segments, first, last}, error);
    return end_segment(&output, segments, ok, error);
}

bool segments_drop_after(Segments *segments, int64_t step, Error *error) {
    for (size_t i = 0; i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        if (!is_replaced(segment) && segment_end(segment) > step)
            return rewrite(segments, min_i64(segment->first, step + 1), step, error);
    }
    return true;
}

static bool look_up_size(const Segments *segments, Segment *segment, Error *error) {
    if (segment->bytes >= 0)
        return true;
    char *path = segment_path(segments, segment);
    struct stat status;
    const bool ok =
        stat(path, &status) == 0 || fail_run(error, "cannot read %s: %s", path, strerror(errno));
    if (ok)
        segment->bytes = status.st_size;
    free(path);
    return ok;
}

bool segments_compact(Segments *segments, Error *error) {
    // Go from the newest segment to the oldest, adding up their sizes. `first` becomes the first
    // step of the oldest segment that is at most 1/MERGE_RATIO of the total so far.
    int64_t total = 0, first = 0;
    for (size_t i = segments->count; i--;) {
        Segment *segment = &segments->items[i];
        if (is_replaced(segment))
            continue;
        if (!look_up_size(segments, segment, error))
            return false;
        if (segment->bytes >= MAX_MERGED_BYTES && total)
            break;
        total += segment->bytes;
        if (i + 1 < segments->count && total >= MERGE_RATIO * segment->bytes)
            first = segment->first;
    }
    return !first || rewrite(segments, first, segments_last_step(segments), error);
}

static bool remove_segment(const Segments *segments, const Segment *segment, Error *error) {
    char *path = segment_path(segments, segment);
    const bool ok = lease_check(segments->lease, error) &&
                    file_remove(segments->folder, last_component(path), error);
    free(path);
    return ok;
}

void segments_remove_replaced(Segments *segments, size_t keep_newest) {
    size_t kept = 0;
    for (size_t i = 0; i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        Error unused; // the next call tries again
        if (!is_replaced(segment) || i + keep_newest >= segments->count ||
            !remove_segment(segments, segment, &unused))
            segments->items[kept++] = *segment;
    }
    segments->count = kept;
}

bool segments_remove_all(Segments *segments, Error *error) {
    bool ok = segments_prepare(segments, error);
    for (size_t i = 0; ok && i < segments->count; i++)
        ok = remove_segment(segments, &segments->items[i], error);
    if (ok) {
        segments->count = 0;
        rmdir(segments->folder);
    }
    return ok;
}
