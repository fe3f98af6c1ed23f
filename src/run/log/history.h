// Reads the metrics of a run, which may still be going on.
#pragma once

#include <jansson.h>

#include "io/storage/segments.h"

// The line is the reader's. False ends the reading, with that error.
typedef bool (*StepVisitor)(void *context, json_t *line, Error *error);

// Visits each step once, in order, holding one line at a time. A last line that is cut short is
// passed over.
bool history_read(const char *run_folder, StepVisitor visit, void *context, Error *error);

// The same, with each line as it was written, but for its ending.
typedef bool (*LineVisitor)(void *context, const char *line, size_t size, Error *error);
bool history_read_lines(const char *run_folder, LineVisitor visit, void *context, Error *error);

bool history_exists(const char *run_folder);

// Where a run's metrics are. A run that ended on a bucket, or was copied, may have them twice: then
// those that reach further count.
typedef struct {
    char *path; // of metrics.jsonl
    Segments segments;
    bool has_file, in_segments;
} History;

// Close it whether or not this succeeds.
bool history_locate(History *history, const char *run_folder, Error *error);
void history_close(History *history);
