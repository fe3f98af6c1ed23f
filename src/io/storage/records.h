// A log is a file of records in the order of their steps: lines of metrics, or TensorBoard's
// events.
#pragma once

#include <stdio.h>

#include "base/bytes.h"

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
