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
static bool wait_until_due(AsyncWriter *async_writer, double due) {
    const struct timespec deadline = {(time_t)due, (long)((due - floor(due)) * 1e9)};
    while (!async_writer->stopping && async_writer->asked == async_writer->answered) {
        if (monotonic_seconds() < due)
            pthread_cond_timedwait(&async_writer->changed, &async_writer->lock, &deadline);
        else if (async_writer->waiting.first || async_writer->taken.first)
            break;
        else
            pthread_cond_wait(&async_writer->changed, &async_writer->lock);
    }
    return !async_writer->stopping;
}

static void *work(void *context) {
    AsyncWriter *async_writer = context;
    PendingRecords *taken = &async_writer->taken;
    pthread_mutex_lock(&async_writer->lock);
    for (double due = 0; wait_until_due(async_writer, due);) {
        const int64_t asked = async_writer->asked;
        join(taken, &async_writer->waiting.records, async_writer->waiting.first,
             async_writer->waiting.last);
        clear(&async_writer->waiting);
        pthread_mutex_unlock(&async_writer->lock);

        const double start = monotonic_seconds();
        Error error;
        const bool ok = !taken->first || segments_add(&async_writer->segments, &taken->records,
                                                      taken->first, taken->last, &error);
        due = start + (ok ? async_writer->interval_s : fmax(async_writer->interval_s, 1));

        pthread_mutex_lock(&async_writer->lock);
        async_writer->failing = !ok;
        async_writer->answered = asked;
        pthread_cond_broadcast(&async_writer->changed);
        if (!ok) {
            async_writer->error = error;
            continue;
        }
        // No caller waits for compaction, and if it fails the next one does its work.
        pthread_mutex_unlock(&async_writer->lock);
        clear(taken);
        segments_compact(&async_writer->segments, &error);
        segments_sweep(&async_writer->segments, async_writer->segments.format->spared);
        pthread_mutex_lock(&async_writer->lock);
    }
    pthread_mutex_unlock(&async_writer->lock);
    return NULL;
}

bool async_writer_start(AsyncWriter *async_writer, double interval_s, Error *error) {
    pthread_condattr_t monotonic;
    REQUIRE(pthread_condattr_init(&monotonic) == 0 &&
            pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC) == 0 &&
            pthread_cond_init(&async_writer->changed, &monotonic) == 0 &&
            pthread_mutex_init(&async_writer->lock, NULL) == 0);
    pthread_condattr_destroy(&monotonic);
    async_writer->interval_s = interval_s;
    const int failure = pthread_create(&async_writer->thread, NULL, work, async_writer);
    async_writer->running = !failure;
    return async_writer->running || fail_run(error, "cannot start a thread to write %s: %s",
                                             async_writer->segments.folder, strerror(failure));
}

void async_writer_add(AsyncWriter *async_writer, const Bytes *records, int64_t step) {
    pthread_mutex_lock(&async_writer->lock);
    if (!async_writer->waiting.first)
        pthread_cond_broadcast(&async_writer->changed);
    join(&async_writer->waiting, records, step, step);
    pthread_mutex_unlock(&async_writer->lock);
}

void async_writer_ask(AsyncWriter *async_writer) {
    pthread_mutex_lock(&async_writer->lock);
    async_writer->asked++;
    pthread_cond_broadcast(&async_writer->changed);
    pthread_mutex_unlock(&async_writer->lock);
}

void async_writer_wait(AsyncWriter *async_writer) {
    pthread_mutex_lock(&async_writer->lock);
    while (async_writer->answered < async_writer->asked)
        pthread_cond_wait(&async_writer->changed, &async_writer->lock);
    pthread_mutex_unlock(&async_writer->lock);
}

bool async_writer_is_well(AsyncWriter *async_writer, Error *error) {
    pthread_mutex_lock(&async_writer->lock);
    const bool well = !async_writer->failing;
    if (!well)
        *error = async_writer->error;
    pthread_mutex_unlock(&async_writer->lock);
    return well;
}

void async_writer_stop(AsyncWriter *async_writer) {
    if (!async_writer->running)
        return;
    pthread_mutex_lock(&async_writer->lock);
    async_writer->stopping = true;
    pthread_cond_broadcast(&async_writer->changed);
    pthread_mutex_unlock(&async_writer->lock);
    pthread_join(async_writer->thread, NULL);
    pthread_cond_destroy(&async_writer->changed);
    pthread_mutex_destroy(&async_writer->lock);
    async_writer->running = false;
}

void async_writer_close(AsyncWriter *async_writer) {
    async_writer_stop(async_writer);
    segments_free(&async_writer->segments);
    bytes_free(&async_writer->taken.records);
    bytes_free(&async_writer->waiting.records);
    *async_writer = (AsyncWriter){0};
}
