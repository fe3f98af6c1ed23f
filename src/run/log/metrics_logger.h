// Logs each step's metrics and TensorBoard events, on rank 0. On a disk they are appended to files.
// A bucket (a mounted object store) cannot append to a file, so there a background thread writes
// them as segments: files that each hold a range of steps. A failure to write TensorBoard events
// causes only a warning.
#pragma once

#include "config/recipe.h"
#include "io/storage/async_writer.h"
#include "run/log/metrics.h"

// One of the two logs: the metrics or the TensorBoard events.
typedef struct {
    bool active, warned; // whether the log is in use, and whether a failed write has been reported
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
    Lease *lease; // the run folder's expiring lock, or NULL; it must outlive the logger
    int64_t first_step;
    Log metrics, events;
    Bytes records; // the encoded records of the current step
} MetricsLogger;

// Opens the logs to continue after `last_step`, which is the step of the checkpoint being resumed,
// or 0 for a new run. Any later steps, which a killed run may have logged, are removed.
bool metrics_logger_open(MetricsLogger *logger, const Recipe *recipe, bool on_bucket, Lease *lease,
                         int64_t last_step, const Notes *notes, Error *error);

// If the metrics cannot be written, this warns and keeps them in memory for the next write.
void metrics_logger_add(MetricsLogger *logger, const StepMetrics *metrics);

// Returns once every step so far is stored durably.
bool metrics_logger_sync(MetricsLogger *logger, Error *error);

// Writes any steps that are still buffered, and on a bucket also combines the segments into
// metrics.jsonl. Do not call metrics_logger_add() after this.
bool metrics_logger_finish(MetricsLogger *logger, Error *error);

// Frees the logger without writing. This and metrics_logger_finish() accept a zeroed logger.
void metrics_logger_close(MetricsLogger *logger);
