// A log of per-step records, such as metrics, stored as a folder of files called segments. This
// suits a bucket, where a file cannot be appended to. Each segment holds a range of training steps,
// and is named {prefix}v1.{serial}.steps-{first}-{last}{suffix}.
//
// Segments are read in order of serial number, and each replaces whatever earlier segments hold for
// its first step and all later steps. Appending steps, merging the newest segments and dropping the
// last steps each take only one new file, so the log is consistent at every moment. TensorBoard
// reads a folder of event files by the same rule.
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
    // While a job runs, this many of the newest segments are kept even if they have been replaced,
    // because a reader such as TensorBoard may still have them open.
    size_t keep_newest;
} LogFormat;

// Removes the records after `last_step` from a log that is a single file instead of segments. The
// file may be missing, but must not be on a bucket.
bool log_truncate(const LogFormat *format, const char *path, int64_t last_step, Error *error);

// The value of `last` for a segment whose last step is not known yet, such as a file on a disk that
// is still being appended to. As the end of a range to read, it means the end of the log.
#define OPEN_END INT64_C(999999999999)

typedef struct {
    int64_t serial, first, last; // `last` is first - 1 if the segment only drops steps
    int64_t replaced_from;       // the lowest `first` among the later segments
    int64_t bytes;               // the file's size, or -1 if it has not been looked up yet
} Segment;

// The segment's last step that no later segment replaces.
static inline int64_t segment_end(const Segment *segment) {
    return min_i64(segment->last, segment->replaced_from - 1);
}

typedef struct Segments {
    const LogFormat *format;
    char *folder;
    Segment *items; // in order of serial number
    size_t count;
    int64_t next_serial;
    Lease *lease; // optional; no file is added or removed after this lease is lost
    // Optional: returns a segment's path, which the caller frees. It is for a log that names its
    // own files, as a node's text log does, and that never calls segments_list(). If this is set, a
    // segment is written directly under that path, with no temporary name.
    char *(*path_of)(const struct Segments *segments, const Segment *segment);
} Segments;

// Lists the segments of a log in the run folder `run`. If the log's folder is missing, the log is
// empty. Call segments_free() whether or not this succeeds.
bool segments_list(Segments *segments, const LogFormat *format, const char *run, Error *error);
void segments_free(Segments *segments);

char *segment_path(const Segments *segments, const Segment *segment); // the caller frees it

// Returns a new segment with the next serial number. It does not add the segment to the list.
Segment segments_next(Segments *segments, int64_t first, int64_t last);

int64_t segments_last_step(const Segments *segments);
// Returns whether the segments cover every step from 1 to the last step, with no gap.
bool segments_have_every_step(const Segments *segments);

// Reads the records of steps `first` to `last`. Initialize `segments`, `first` and `last`, and
// leave the other fields zero.
typedef struct {
    const Segments *segments;
    int64_t first, last;
    size_t index; // the index of the open segment, or of the next one to open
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

// Replaces the log with steps 1 to `last` of the single-file log at `path`.
bool segments_import(Segments *segments, const char *path, int64_t last, Error *error);

// Writes the whole log as a single file at `path`.
bool segments_export(const Segments *segments, const char *path, Error *error);

// Drops the steps after `step` from the log, by adding a segment that replaces them.
bool segments_drop_after(Segments *segments, int64_t step, Error *error);

// Merges the newest small segments into one, once their total size is at least 8 times the size of
// the oldest of them. Because merged files grow geometrically, each byte is rewritten only a few
// times. Merging stops at segments of 4 MiB, so a log has roughly one file per 4 MiB.
bool segments_compact(Segments *segments, Error *error);

// Removes the replaced segments, except those among the `keep_newest` newest segments.
void segments_remove_replaced(Segments *segments, size_t keep_newest);

// Removes all segments and their folder. The newest segment is removed last, so if this is
// interrupted, the log still has the same last step.
bool segments_remove_all(Segments *segments, Error *error);
