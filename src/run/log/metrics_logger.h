// What rank 0 records of each step: its metrics, and its events for TensorBoard. On a disk they are
// appended to files, and on a bucket spooled into segments. Only the metrics can fail a run.
#pragma once

#include "config/recipe.h"
#include "io/storage/async_writer.h"
#include "run/log/metrics.h"

typedef struct {
    bool active, warned;
    AsyncWriter async_writer; // on a bucket
    char *path;               // on a disk
    int fd;
    int64_t size;
    Bytes pending;
} Log;

// It must not move once opened.
typedef struct {
    const Recipe *recipe;
    const Notes *notes;
    bool on_bucket;
    Lease *lease; // of the folder, or NULL; it must outlast the book
    int64_t first_step;
    Log metrics, events;
    Bytes records; // of one step
} MetricsLogger;

// Keeps the steps up to `last_step`, and drops what a killed run wrote after its checkpoint.
bool metrics_logger_open(MetricsLogger *logger, const Recipe *recipe, bool on_bucket, Lease *lease,
                         int64_t last_step, const Notes *notes, Error *error);

// Metrics that cannot be written wait in memory, with a note.
void metrics_logger_add(MetricsLogger *logger, const StepMetrics *metrics);

// Returns once every step so far is stored.
bool metrics_logger_sync(MetricsLogger *logger, Error *error);

// No step may follow. It stores the rest, and on a bucket then metrics.jsonl.
bool metrics_logger_finish(MetricsLogger *logger, Error *error);

// It writes nothing more. This and metrics_logger_finish() do nothing to a book of zeros.
void metrics_logger_close(MetricsLogger *logger);
