#include "io/storage/async_writer.h"

#include <math.h>
#include <string.h>

#include "base/host.h"

static void append_records(PendingRecords *to, const Bytes *records, int64_t first, int64_t last) {
    bytes_append(&to->records, records->data, records->size);
    to->first = to->first ? to->first : first;
    to->last = max_i64(to->last, last);
}

static void clear(PendingRecords *pending) {
    pending->records.size = 0;
    pending->first = pending->last = 0;
}

// Waits until a flush is requested, or until the time `due` has passed and there are records to
// write. Call it with the mutex held. Returns false if the thread should stop.
static bool wait_until_due(AsyncWriter *writer, double due) {
    while (!writer->stopping && writer->requested == writer->attempted) {
        if (monotonic_seconds() < due)
            condition_wait_until(&writer->changed, &writer->lock, due);
        else if (writer->waiting.first || writer->taken.first)
            break;
        else
            pthread_cond_wait(&writer->changed, &writer->lock);
    }
    return !writer->stopping;
}

static void *run_writer_thread(void *context) {
    AsyncWriter *writer = context;
    PendingRecords *taken = &writer->taken;
    pthread_mutex_lock(&writer->lock);
    for (double due = 0; wait_until_due(writer, due);) {
        const int64_t requested = writer->requested;
        append_records(taken, &writer->waiting.records, writer->waiting.first,
                       writer->waiting.last);
        clear(&writer->waiting);
        pthread_mutex_unlock(&writer->lock);

        const double start = monotonic_seconds();
        Error error;
        const bool ok = !taken->first || segments_add(&writer->segments, &taken->records,
                                                      taken->first, taken->last, &error);
        due = start + (ok ? writer->interval_s : fmax(writer->interval_s, 1));

        pthread_mutex_lock(&writer->lock);
        writer->error = ok ? (Error){0} : error;
        writer->attempted = requested;
        pthread_cond_broadcast(&writer->changed);
        if (!ok)
            continue;
        // Merge small segments only now, after waking the callers, so that they do not wait for it.
        // A failure is ignored, because the merge is tried again after the next write.
        pthread_mutex_unlock(&writer->lock);
        clear(taken);
        segments_compact(&writer->segments, &error);
        segments_remove_replaced(&writer->segments, writer->segments.format->keep_newest);
        pthread_mutex_lock(&writer->lock);
    }
    pthread_mutex_unlock(&writer->lock);
    return NULL;
}

bool async_writer_start(AsyncWriter *writer, double interval_s, Error *error) {
    condition_init(&writer->changed);
    pthread_mutex_init(&writer->lock, NULL);
    writer->interval_s = interval_s;
    const int failure = pthread_create(&writer->thread, NULL, run_writer_thread, writer);
    writer->running = !failure;
    return writer->running || fail_run(error, "cannot start a thread to write %s: %s",
                                       writer->segments.folder, strerror(failure));
}

void async_writer_add(AsyncWriter *writer, const Bytes *records, int64_t step) {
    pthread_mutex_lock(&writer->lock);
    if (!writer->waiting.first)
        pthread_cond_broadcast(&writer->changed);
    append_records(&writer->waiting, records, step, step);
    pthread_mutex_unlock(&writer->lock);
}

void async_writer_request_flush(AsyncWriter *writer) {
    pthread_mutex_lock(&writer->lock);
    writer->requested++;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}

void async_writer_wait(AsyncWriter *writer) {
    pthread_mutex_lock(&writer->lock);
    while (writer->attempted < writer->requested)
        pthread_cond_wait(&writer->changed, &writer->lock);
    pthread_mutex_unlock(&writer->lock);
}

bool async_writer_check(AsyncWriter *writer, Error *error) {
    pthread_mutex_lock(&writer->lock);
    const bool ok = problems_check(&writer->error, error);
    pthread_mutex_unlock(&writer->lock);
    return ok;
}

void async_writer_stop(AsyncWriter *writer) {
    if (!writer->running)
        return;
    pthread_mutex_lock(&writer->lock);
    writer->stopping = true;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->thread, NULL);
    pthread_cond_destroy(&writer->changed);
    pthread_mutex_destroy(&writer->lock);
    writer->running = false;
}

void async_writer_close(AsyncWriter *writer) {
    async_writer_stop(writer);
    segments_free(&writer->segments);
    bytes_free(&writer->taken.records);
    bytes_free(&writer->waiting.records);
    *writer = (AsyncWriter){0};
}
