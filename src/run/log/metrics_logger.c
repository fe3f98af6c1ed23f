#include "run/log/metrics_logger.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/backoff.h"
#include "base/file.h"
#include "run/log/events.h"
#include "run/log/history.h"

// The resume_*() functions prepare a log to continue after `step`, the step of the checkpoint being
// resumed. They remove any later steps that a killed run logged. The existing log may have been
// written on either a disk or a bucket. They are safe to interrupt at any point. The caller frees
// `segments` even if they fail.

// If the metrics are in segments, this moves them into metrics.jsonl. No segments remain afterward.
static bool resume_metrics_on_disk(const char *out, int64_t step, Error *error) {
    History history;
    Segments *segments = &history.segments;
    const bool ok = history_locate(&history, out, error) &&
                    (!history.in_segments || segments_export(segments, history.path, error)) &&
                    (!segments->count || segments_remove_all(segments, error)) &&
                    log_truncate(&METRICS_FORMAT, history.path, step, error);
    history_close(&history);
    return ok;
}

// If the metrics are in metrics.jsonl, this moves them into segments. The file is removed in any
// case: new steps go only to the segments, so a reader could mistake the outdated file for the
// whole run.
static bool resume_metrics_on_bucket(Segments *segments, const char *out, int64_t step,
                                     Lease *lease, Error *error) {
    History history;
    bool ok = history_locate(&history, out, error);
    *segments = history.segments;
    segments->lease = lease;
    history.segments = (Segments){0};
    ok = ok && segments_prepare(segments, error);
    if (ok && history.has_file)
        ok = (history.in_segments || segments_import(segments, history.path, step, error)) &&
             lease_check(lease, error) && file_remove(out, "metrics.jsonl", error);
    history_close(&history);
    if (ok && !segments->count) // add an empty segment, like the empty metrics.jsonl on a disk
        return segments_add(segments, &(Bytes){0}, step + 1, step, error);
    return ok && segments_drop_after(segments, step, error);
}

// Removes the steps after `step` from the existing event files. TensorBoard would discard those
// steps by itself, but only for the tags that also appear in the new event file.
static bool resume_events_on_disk(Segments *segments, const char *out, int64_t step, Error *error) {
    bool ok =
        segments_list(segments, &EVENT_FORMAT, out, error) && segments_prepare(segments, error);
    if (ok)
        segments_remove_replaced(segments, EVENT_FORMAT.keep_newest);
    for (size_t i = 0; ok && i < segments->count; i++) {
        const Segment *segment = &segments->items[i];
        char *path = segment_path(segments, segment);
        ok = segment->last <= step ||
             log_truncate(&EVENT_FORMAT, path, min_i64(step, segment_end(segment)), error);
        free(path);
    }
    return ok;
}

static bool resume_events_on_bucket(Segments *segments, const char *out, int64_t step, Lease *lease,
                                    Error *error) {
    const bool listed = segments_list(segments, &EVENT_FORMAT, out, error);
    segments->lease = lease;
    return listed && segments_prepare(segments, error) &&
           segments_drop_after(segments, step, error);
}

// Sleeps and returns true if a failed write should be retried. These retries block training, so
// there are none once this job has lost its lease on the run folder and may no longer write there.
static bool should_retry(const MetricsLogger *logger, Backoff *backoff) {
    return lease_check(logger->lease, &(Error){0}) && backoff_retry(backoff, logger->notes);
}

static bool open_file(Log *log, Error *error) {
    log->fd = open(log->path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    log->size = log->fd < 0 ? -1 : lseek(log->fd, 0, SEEK_END);
    return log->size >= 0 || fail_input(error, "cannot write %s: %s", log->path, strerror(errno));
}

typedef bool (*ResumeSegments)(Segments *segments, const char *out, int64_t step, Lease *lease,
                               Error *error);

static bool open_async_writer(MetricsLogger *logger, Log *log, ResumeSegments resume,
                              Error *error) {
    Segments *segments = &log->async_writer.segments;
    for (Backoff backoff = STORAGE_BACKOFF;
         !resume(segments, logger->recipe->out, logger->first_step - 1, logger->lease, error);) {
        segments_free(segments);
        if (!should_retry(logger, &backoff))
            return false;
    }
    segments_remove_replaced(segments, segments->format->keep_newest);
    return async_writer_start(&log->async_writer, logger->recipe->log.flush_seconds, error);
}

static bool open_metrics(MetricsLogger *logger, Error *error) {
    Log *log = &logger->metrics;
    log->path = string_format("%s/metrics.jsonl", logger->recipe->out);
    if (logger->on_bucket)
        return open_async_writer(logger, log, resume_metrics_on_bucket, error);
    return resume_metrics_on_disk(logger->recipe->out, logger->first_step - 1, error) &&
           open_file(log, error);
}

// On a disk each job writes a new event file, which starts at the job's first step.
static bool open_events(MetricsLogger *logger, Error *error) {
    if (logger->on_bucket)
        return open_async_writer(logger, &logger->events, resume_events_on_bucket, error);
    Segments segments;
    const bool ok =
        resume_events_on_disk(&segments, logger->recipe->out, logger->first_step - 1, error);
    const Segment next = segments_next(&segments, logger->first_step, OPEN_END);
    logger->events.path = segment_path(&segments, &next);
    segments_free(&segments);
    return ok;
}

static void warn_of_events(MetricsLogger *logger, const Error *error) {
    if (!logger->events.warned)
        note(logger->notes, "continuing, though TensorBoard may lack steps: %s", error->message);
    logger->events.warned = true;
}

static void give_up_events(MetricsLogger *logger, const Error *error) {
    warn_of_events(logger, error);
    logger->events.active = false;
}

bool metrics_logger_open(MetricsLogger *logger, const Recipe *recipe, bool on_bucket, Lease *lease,
                         int64_t last_step, const Notes *notes, Error *error) {
    *logger = (MetricsLogger){recipe,           notes,          on_bucket, lease, last_step + 1,
                              .metrics.fd = -1, .events.fd = -1};
    logger->metrics.active = open_metrics(logger, error);
    logger->events.active = logger->metrics.active && recipe->log.tensorboard;
    Error problem;
    if (logger->events.active && !open_events(logger, &problem))
        give_up_events(logger, &problem);
    return logger->metrics.active;
}

// Writes the pending records to the log's file. It starts where the last successful write ended,
// and so overwrites any partial data from a failed write.
static bool write_pending(Log *log, Error *error) {
    Bytes *pending = &log->pending;
    if (pending->size && !((log->fd >= 0 || open_file(log, error)) &&
                           file_write_at(log->fd, log->path, log->size, pending->data,
                                         (int64_t)pending->size, error)))
        return false;
    log->size += (int64_t)pending->size;
    pending->size = 0;
    return true;
}

// Moves the current step's records to `log`. Returns false if the log's latest write failed.
// Records that could not be written are kept for the next write.
static bool add_records(MetricsLogger *logger, Log *log, int64_t step, Error *error) {
    Bytes *records = &logger->records;
    if (logger->on_bucket)
        async_writer_add(&log->async_writer, records, step);
    else
        bytes_append(&log->pending, records->data, records->size);
    records->size = 0;
    return logger->on_bucket ? async_writer_check(&log->async_writer, error)
                             : write_pending(log, error);
}

static void add_events(MetricsLogger *logger, const StepMetrics *m) {
    if (m->step == logger->first_step) {
        if (!logger->on_bucket)
            EVENT_FORMAT.add_file_header(&logger->records, m->step);
        events_add_recipe(&logger->records, logger->recipe, m->step);
    }
    events_add_step(&logger->records, m);
    Error problem;
    if (!add_records(logger, &logger->events, m->step, &problem))
        (logger->on_bucket ? warn_of_events : give_up_events)(logger, &problem);
}

void metrics_logger_add(MetricsLogger *logger, const StepMetrics *m) {
    Error problem;
    metrics_add_line(&logger->records, m);
    const bool ok = add_records(logger, &logger->metrics, m->step, &problem);
    if (!ok && !logger->metrics.warned)
        note(logger->notes, "keeping the metrics in memory until they can be written: %s",
             problem.message);
    logger->metrics.warned = !ok;
    if (logger->events.active)
        add_events(logger, m);
}

static bool sync_file(const Log *log, Error *error) {
    return log->fd < 0 || fsync(log->fd) == 0 ||
           fail_run(error, "cannot write %s: %s", log->path, strerror(errno));
}

// Flushes the metrics and the events concurrently, and retries on failure. The events are less
// important: if an earlier failure to write them has already been reported, they cause at most one
// retry.
static bool sync_async_writers(MetricsLogger *logger, Error *error) {
    AsyncWriter *metrics = &logger->metrics.async_writer, *events = &logger->events.async_writer;
    bool ok, events_ok = true;
    Error problem;
    Backoff backoff = STORAGE_BACKOFF;
    do {
        async_writer_request_flush(metrics);
        if (logger->events.active) {
            async_writer_request_flush(events);
            async_writer_wait(events);
            events_ok = async_writer_check(events, &problem);
        }
        async_writer_wait(metrics);
        ok = async_writer_check(metrics, error);
    } while ((!ok || (!events_ok && !(logger->events.warned && backoff.retries))) &&
             should_retry(logger, &backoff));
    if (!events_ok)
        warn_of_events(logger, &problem);
    return ok;
}

bool metrics_logger_sync(MetricsLogger *logger, Error *error) {
    if (logger->on_bucket)
        return sync_async_writers(logger, error);
    Error problem;
    if (logger->events.active && !sync_file(&logger->events, &problem))
        give_up_events(logger, &problem);
    return write_pending(&logger->metrics, error) && sync_file(&logger->metrics, error);
}

// Stops the background thread. Then removes the small segments that have been merged into larger
// ones, so that other tools see each step only once.
static void finish_async_writer(Log *log) {
    async_writer_stop(&log->async_writer);
    if (log->active)
        segments_remove_replaced(&log->async_writer.segments, 0);
    log->active = false;
}

bool metrics_logger_finish(MetricsLogger *logger, Error *error) {
    if (!logger->on_bucket || !logger->metrics.active)
        return write_pending(&logger->metrics, error);
    if (!sync_async_writers(logger, error))
        return false;
    finish_async_writer(&logger->metrics);
    finish_async_writer(&logger->events);
    for (Backoff backoff = STORAGE_BACKOFF;
         !segments_export(&logger->metrics.async_writer.segments, logger->metrics.path, error);) {
        if (!should_retry(logger, &backoff))
            return false;
    }
    return true;
}

static void close_log(Log *log) {
    async_writer_close(&log->async_writer);
    if (log->path && log->fd >= 0)
        close(log->fd);
    bytes_free(&log->pending);
    free(log->path);
}

void metrics_logger_close(MetricsLogger *logger) {
    close_log(&logger->metrics);
    close_log(&logger->events);
    bytes_free(&logger->records);
    *logger = (MetricsLogger){0};
}
