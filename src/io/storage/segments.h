// A log as a folder of files, each named PREFIXv1.SERIAL.steps-FIRST-LASTSUFFIX.
//
// One rule gives the log: in the order of the serials, each segment replaces every step from its
// first on. So adding steps, merging the newest segments and dropping steps are each one new file,
// and the log is whole between any two operations. TensorBoard reads a folder by the same rule.
#pragma once

#include <stdio.h>

#include "base/bytes.h"
#include "io/storage/lease.h"

typedef struct {
    Bytes bytes;
    int64_t step; // 0 if it belongs to none
} Record;

typedef struct {
    const char *folder, *prefix, *suffix; // of its segments, within a run's folder
    // False at the end, at a record that is cut short, and when the stream fails.
    bool (*read)(FILE *stream, Record *record);
    void (*add_heading)(Bytes *buffer, int64_t first_step); // optional: how each file starts
    size_t spared; // while a job runs, so many of the newest segments stay even if replaced
} LogFormat;

// Drops what follows the last record up to that step. The file need not exist. Not for a bucket.
bool log_truncate(const LogFormat *format, const char *path, int64_t last_step, Error *error);

// The last step of a segment that grows on a disk.
#define OPEN_END INT64_C(999999999999)

typedef struct {
    int64_t serial, first, last; // `last` is first - 1 in one that only drops steps
    int64_t replaced_from;       // the least first step of those after it
    int64_t bytes;               // -1 until it is needed
} Segment;

static inline bool segment_is_replaced(const Segment *segment) {
    return segment->replaced_from <= segment->first;
}

// The last of its steps that counts.
static inline int64_t segment_end(const Segment *segment) {
    return min_i64(segment->last, segment->replaced_from - 1);
}

typedef struct Segments {
    const LogFormat *format;
    char *folder;
    Segment *items; // by serial
    size_t count;
    int64_t next_serial;
    Lease *lease; // if a writer sets this, nothing is added or removed once it is lost
    // Optional, for a log that shares its folder with others and is never listed. It names each
    // file, and the file is written under that name from the start. The caller frees the path.
    char *(*path_of)(const struct Segments *segments, const Segment *segment);
} Segments;

// A folder that does not exist has none. Free them whether or not this succeeds.
bool segments_list(Segments *segments, const LogFormat *format, const char *run, Error *error);
void segments_free(Segments *segments);

char *segment_path(const Segments *segments, const Segment *segment); // the caller frees it

// Names the next segment. It is in the list only once it is written and given to segments_admit().
Segment segments_next(Segments *segments, int64_t first, int64_t last);
void segments_admit(Segments *segments, Segment segment);

int64_t segments_last_step(const Segments *segments);
bool segments_have_every_step(const Segments *segments); // from 1 to the last

// Start it with `segments`, `first` and `last`, and zeros for the rest.
typedef struct {
    const Segments *segments;
    int64_t first, last;
    size_t index; // of the segment that is open, or is next
    FILE *stream;
    bool failed;
} SegmentReader;

// False at the end, and on a failure, which sets `failed`.
bool segment_reader_next(SegmentReader *reader, Record *record, Error *error);
void segment_reader_close(SegmentReader *reader);

// The functions below change a log only in the ways that a bucket allows: a file is written whole
// and once, or it is removed. Each may fail or be killed at any point, and be called again.

// Makes the folder, and clears what a killed writer left unfinished.
bool segments_prepare(Segments *segments, Error *error);

// `records` holds those steps.
bool segments_add(Segments *segments, const Bytes *records, int64_t first, int64_t last,
                  Error *error);

// Replaces the log by the steps up to `last` of a plain file.
bool segments_import(Segments *segments, const char *path, int64_t last, Error *error);
bool segments_export(const Segments *segments, const char *path, Error *error);

bool segments_drop_after(Segments *segments, int64_t step, Error *error);

// Merges the newest small segments once they hold 8 times the oldest of them. So each byte is
// written a few times at most, and the count grows by one for every 4 MiB or more.
bool segments_compact(Segments *segments, Error *error);

// Removes those that are replaced, unless they are among the newest `spared`.
void segments_sweep(Segments *segments, size_t spared);

// With their folder. Until the last is gone, segments_last_step() stays the same.
bool segments_remove_all(Segments *segments, Error *error);
