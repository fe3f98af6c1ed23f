// Logs each step's metrics and TensorBoard events, on rank 0. On a disk they are appended to files,
// and on a bucket a background thread writes them as segments. A failure to write events is only a
// warning.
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
    Bytes pending; // records not yet written
} Log;

// The struct must not be moved once it is open.
typedef struct {
    const Recipe *recipe;
    const Notes *notes;
    bool on_bucket;
    Lease *lease; // the lease on the run folder, or NULL; it must outlive the logger
    int64_t first_step;
    Log metrics, events;
    Bytes records; // the encoded records of the current step
} MetricsLogger;

// Keeps the steps up to `last_step`, and drops what a killed run wrote after its checkpoint.
bool metrics_logger_open(MetricsLogger *logger, const Recipe *recipe, bool on_bucket, Lease *lease,
                         int64_t last_step, const Notes *notes, Error *error);

// If the metrics cannot be written, this warns and keeps them in memory for the next write.
void metrics_logger_add(MetricsLogger *logger, const StepMetrics *metrics);

// Returns once every step so far is stored durably.
bool metrics_logger_sync(MetricsLogger *logger, Error *error);

// Stores the remaining steps, and on a bucket also writes metrics.jsonl. Add no step afterward.
bool metrics_logger_finish(MetricsLogger *logger, Error *error);

// Frees the logger without writing. This and metrics_logger_finish() accept a zeroed logger.
void metrics_logger_close(MetricsLogger *logger);
