#include "io/storage/async_writer.h"

#include <math.h>
#include <string.h>
#include <time.h>

#include "base/host.h"

static void join(PendingRecords *to, const Bytes *records, int64_t first, int64_t last) {
    bytes_append(&to->records, records->data, records->size);
    to->first = to->first ? to->first : first;
    to->last = max_i64(to->last, last);
}

static void clear(PendingRecords *pending) {
    pending->records.size = 0;
    pending->first = pending->last = 0;
}

// Call this with the mutex held. Returns false if the thread should stop.
static bool wait_until_due(AsyncWriter *writer, double due) {
    const struct timespec deadline = {(time_t)due, (long)((due - floor(due)) * 1e9)};
    while (!writer->stopping && writer->asked == writer->answered) {
        if (monotonic_seconds() < due)
            pthread_cond_timedwait(&writer->changed, &writer->lock, &deadline);
        else if (writer->waiting.first || writer->taken.first)
            break;
        else
            pthread_cond_wait(&writer->changed, &writer->lock);
    }
    return !writer->stopping;
}

static void *work(void *context) {
    AsyncWriter *writer = context;
    PendingRecords *taken = &writer->taken;
    pthread_mutex_lock(&writer->lock);
    for (double due = 0; wait_until_due(writer, due);) {
        const int64_t asked = writer->asked;
        join(taken, &writer->waiting.records, writer->waiting.first, writer->waiting.last);
        clear(&writer->waiting);
        pthread_mutex_unlock(&writer->lock);

        const double start = monotonic_seconds();
        Error error;
        const bool ok = !taken->first || segments_add(&writer->segments, &taken->records,
                                                      taken->first, taken->last, &error);
        due = start + (ok ? writer->interval_s : fmax(writer->interval_s, 1));

        pthread_mutex_lock(&writer->lock);
        writer->failing = !ok;
        writer->answered = asked;
        pthread_cond_broadcast(&writer->changed);
        if (!ok) {
            writer->error = error;
            continue;
        }
        // No caller waits for compaction, and if it fails the next one does its work.
        pthread_mutex_unlock(&writer->lock);
        clear(taken);
        segments_compact(&writer->segments, &error);
        segments_remove_replaced(&writer->segments, writer->segments.format->spared);
        pthread_mutex_lock(&writer->lock);
    }
    pthread_mutex_unlock(&writer->lock);
    return NULL;
}

bool async_writer_start(AsyncWriter *writer, double interval_s, Error *error) {
    pthread_condattr_t monotonic;
    REQUIRE(pthread_condattr_init(&monotonic) == 0 &&
            pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC) == 0 &&
            pthread_cond_init(&writer->changed, &monotonic) == 0 &&
            pthread_mutex_init(&writer->lock, NULL) == 0);
    pthread_condattr_destroy(&monotonic);
    writer->interval_s = interval_s;
    const int failure = pthread_create(&writer->thread, NULL, work, writer);
    writer->running = !failure;
    return writer->running || fail_run(error, "cannot start a thread to write %s: %s",
                                       writer->segments.folder, strerror(failure));
}

void async_writer_add(AsyncWriter *writer, const Bytes *records, int64_t step) {
    pthread_mutex_lock(&writer->lock);
    if (!writer->waiting.first)
        pthread_cond_broadcast(&writer->changed);
    join(&writer->waiting, records, step, step);
    pthread_mutex_unlock(&writer->lock);
}

void async_writer_request_flush(AsyncWriter *writer) {
    pthread_mutex_lock(&writer->lock);
    writer->asked++;
    pthread_cond_broadcast(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}

void async_writer_wait(AsyncWriter *writer) {
    pthread_mutex_lock(&writer->lock);
    while (writer->answered < writer->asked)
        pthread_cond_wait(&writer->changed, &writer->lock);
    pthread_mutex_unlock(&writer->lock);
}

bool async_writer_check(AsyncWriter *writer, Error *error) {
    pthread_mutex_lock(&writer->lock);
    const bool well = !writer->failing;
    if (!well)
        *error = writer->error;
    pthread_mutex_unlock(&writer->lock);
    return well;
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
