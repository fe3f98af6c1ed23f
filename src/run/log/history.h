// Reads the metrics of a run, which may still be training. On a disk they are in the file
// metrics.jsonl. A bucket (a mounted object store) cannot append to a file, so there they are in
// segments: files that each hold a range of steps (see io/storage/segments.h).
#pragma once

#include <jansson.h>

#include "io/storage/segments.h"

// A callback that receives one step's metrics. It must not release `line`. To stop the reading, it
// sets `error` and returns false, and history_read() then returns false too.
typedef bool (*StepVisitor)(void *context, json_t *line, Error *error);

// Visits each step once, in order, holding one line in memory at a time. A truncated last line is
// skipped.
bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error);

// Like history_read(), but gives each line's text, without its line ending.
typedef bool (*LineVisitor)(void *context, const char *line, size_t size, Error *error);
bool history_read_lines(const char *run_folder, LineVisitor visit, void *context, Error *error);

bool history_exists(const char *run_folder);

// The location of a run's metrics. A run that finished on a bucket, or was copied, may have both
// metrics.jsonl and segments. In that case, whichever of the two reaches the later step is used.
typedef struct {
    char *path; // of metrics.jsonl
    Segments segments;
    bool has_file, in_segments; // `in_segments` is true if the segments are used, not the file
} History;

// Finds a run's metrics. Call history_close() afterward, whether or not this succeeds.
bool history_locate(History *history, const char *run_folder, Error *error);
void history_close(History *history);
