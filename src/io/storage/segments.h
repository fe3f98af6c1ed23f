// A log stored as a folder of segment files, named {prefix}v1.{serial}.steps-{first}-{last}{suffix}
//
// Segments are read in order of serial number, and each supersedes all earlier records from its
// first step on. So one new file is enough to append steps, merge the newest segments or drop
// steps, and the log is always consistent. TensorBoard reads a folder by the same rule.
#pragma once

#include <stdio.h>

#include "base/bytes.h"
#include "io/storage/lease.h"

typedef struct {
    Bytes bytes;
    int64_t step; // 0 if the record belongs to no step, as a file's header does
} Record;

typedef struct {
    const char *folder, *prefix, *suffix; // `folder` is relative to the run's folder
    // Reads one record. Returns false at the end, at a truncated record, and if the stream fails.
    bool (*read)(FILE *stream, Record *record);
    void (*add_file_header)(Bytes *buffer, int64_t first_step); // optional: a file header
    size_t keep_newest; // while a job runs, this many newest segments are kept even if replaced
} LogFormat;

// Truncates a plain log file after `last_step`. It may be missing, but must not be on a bucket.
bool log_truncate(const LogFormat *format, const char *path, int64_t last_step, Error *error);

// The `last` of a segment that is still being appended to, on a disk.
#define OPEN_END INT64_C(999999999999)

typedef struct {
    int64_t serial, first, last; // `last` is first - 1 if the segment only drops steps
    int64_t replaced_from;       // the lowest `first` among the later segments
    int64_t bytes;               // -1 until it is needed
} Segment;

// The segment's last step that no later segment replaces.
static inline int64_t segment_end(const Segment *segment) {
    return min_i64(segment->last, segment->replaced_from - 1);
}

typedef struct Segments {
    const LogFormat *format;
    char *folder;
    Segment *items; // by serial
    size_t count;
    int64_t next_serial;
    Lease *lease; // optional; no file is added or removed after this lease is lost
    // Optional, for a log that shares its folder and never uses segments_list(). Returns a
    // segment's path, which the caller frees. The file is written there with no temporary name.
    char *(*path_of)(const struct Segments *segments, const Segment *segment);
} Segments;

// A missing folder has no segments. Call segments_free() whether or not this succeeds.
bool segments_list(Segments *segments, const LogFormat *format, const char *run, Error *error);
void segments_free(Segments *segments);

char *segment_path(const Segments *segments, const Segment *segment); // the caller frees it

// Allocates the next serial. It does not add the segment to the list.
Segment segments_next(Segments *segments, int64_t first, int64_t last);

int64_t segments_last_step(const Segments *segments);
bool segments_have_every_step(const Segments *segments); // from 1 to the last

// Initialize `segments`, `first` and `last`, and leave the other fields zero.
typedef struct {
    const Segments *segments;
    int64_t first, last;
    size_t index; // of the segment that is open, or is next
    FILE *stream;
    bool failed;
} SegmentReader;

// Returns false at the end, and on a failure, which sets `failed`.
bool segment_reader_next(SegmentReader *reader, Record *record, Error *error);
void segment_reader_close(SegmentReader *reader);

// The functions below change a log only in the ways that a bucket allows: a file is written whole
// and once, or it is removed. Each may fail or be killed at any point, and be called again.

// Creates the folder, and removes the unfinished files of a writer that was killed.
bool segments_prepare(Segments *segments, Error *error);

// Appends a segment with the records of steps `first` to `last`.
bool segments_add(Segments *segments, const Bytes *records, int64_t first, int64_t last,
                  Error *error);

// Replaces the log with steps 1 to `last` of the plain log file at `path`.
bool segments_import(Segments *segments, const char *path, int64_t last, Error *error);
bool segments_export(const Segments *segments, const char *path, Error *error);

bool segments_drop_after(Segments *segments, int64_t step, Error *error);

// Merges the newest small segments when their total size is 8 times that of the oldest one. So each
// byte is rewritten only a few times, and there is at most about one file per 4 MiB.
bool segments_compact(Segments *segments, Error *error);

// Removes the replaced segments, except those among the `keep_newest` newest segments.
void segments_remove_replaced(Segments *segments, size_t keep_newest);

// Removes the folder too. segments_last_step() does not change until the last segment is removed.
bool segments_remove_all(Segments *segments, Error *error);
