// Reads the metrics of a run, which may still be going on.
#pragma once

#include <jansson.h>

#include "io/storage/segments.h"

// `line` is borrowed. Returning false stops the reading, which then fails with `error`.
typedef bool (*StepVisitor)(void *context, json_t *line, Error *error);

// Visits each step once, in order, holding one line in memory at a time. A truncated last line is
// skipped.
bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error);

// Like history_read(), but gives each line's text, without its line ending.
typedef bool (*LineVisitor)(void *context, const char *line, size_t size, Error *error);
bool history_read_lines(const char *run_folder, LineVisitor visit, void *context, Error *error);

bool history_exists(const char *run_folder);

// Where a run's metrics are. A run that finished on a bucket, or was copied, may have both a file
// and segments. Whichever reaches the later step is used.
typedef struct {
    char *path; // of metrics.jsonl
    Segments segments;
    bool has_file, in_segments; // `in_segments` is true if the segments are used, not the file
} History;

// Close it whether or not this succeeds.
bool history_locate(History *history, const char *run_folder, Error *error);
void history_close(History *history);
