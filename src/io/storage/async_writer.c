#include "io/storage/async_writer.h"

#include <math.h>
#include <string.h>
#include <time.h>

#include "base/host.h"

static void join(Unwritten *to, const Bytes *records, int64_t first, int64_t last) {
    bytes_append(&to->records, records->data, records->size);
    to->first = to->first ? to->first : first;
    to->last = max_i64(to->last, last);
}

static void clear(Unwritten *unwritten) {
    unwritten->records.size = 0;
    unwritten->first = unwritten->last = 0;
}

// With the lock held. False if the thread is to end.
static bool wait_for_turn(Spool *spool, double due) {
    const struct timespec deadline = {(time_t)due, (long)((due - floor(due)) * 1e9)};
    while (!spool->stopping && spool->asked == spool->answered) {
        if (monotonic_seconds() < due)
            pthread_cond_timedwait(&spool->changed, &spool->lock, &deadline);
        else if (spool->waiting.first || spool->taken.first)
            break;
        else
            pthread_cond_wait(&spool->changed, &spool->lock);
    }
    return !spool->stopping;
}

static void *work(void *context) {
    Spool *spool = context;
    Unwritten *taken = &spool->taken;
    pthread_mutex_lock(&spool->lock);
    for (double due = 0; wait_for_turn(spool, due);) {
        const int64_t asked = spool->asked;
        join(taken, &spool->waiting.records, spool->waiting.first, spool->waiting.last);
        clear(&spool->waiting);
        pthread_mutex_unlock(&spool->lock);

        const double start = monotonic_seconds();
        Error error;
        const bool ok = !taken->first || segments_add(&spool->segments, &taken->records,
                                                      taken->first, taken->last, &error);
        due = start + (ok ? spool->interval_s : fmax(spool->interval_s, 1));

        pthread_mutex_lock(&spool->lock);
        spool->failing = !ok;
        spool->answered = asked;
        pthread_cond_broadcast(&spool->changed);
        if (!ok) {
            spool->error = error;
            continue;
        }
        // Nobody waits for the tidying, and a later one makes up for one that fails.
        pthread_mutex_unlock(&spool->lock);
        clear(taken);
        segments_compact(&spool->segments, &error);
        segments_sweep(&spool->segments, spool->segments.format->spared);
        pthread_mutex_lock(&spool->lock);
    }
    pthread_mutex_unlock(&spool->lock);
    return NULL;
}

bool spool_start(Spool *spool, double interval_s, Error *error) {
    pthread_condattr_t monotonic;
    REQUIRE(pthread_condattr_init(&monotonic) == 0 &&
            pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC) == 0 &&
            pthread_cond_init(&spool->changed, &monotonic) == 0 &&
            pthread_mutex_init(&spool->lock, NULL) == 0);
    pthread_condattr_destroy(&monotonic);
    spool->interval_s = interval_s;
    const int failure = pthread_create(&spool->thread, NULL, work, spool);
    spool->running = !failure;
    return spool->running || fail_run(error, "cannot start a thread to write %s: %s",
                                      spool->segments.folder, strerror(failure));
}

void spool_add(Spool *spool, const Bytes *records, int64_t step) {
    pthread_mutex_lock(&spool->lock);
    if (!spool->waiting.first)
        pthread_cond_broadcast(&spool->changed);
    join(&spool->waiting, records, step, step);
    pthread_mutex_unlock(&spool->lock);
}

void spool_ask(Spool *spool) {
    pthread_mutex_lock(&spool->lock);
    spool->asked++;
    pthread_cond_broadcast(&spool->changed);
    pthread_mutex_unlock(&spool->lock);
}

void spool_wait(Spool *spool) {
    pthread_mutex_lock(&spool->lock);
    while (spool->answered < spool->asked)
        pthread_cond_wait(&spool->changed, &spool->lock);
    pthread_mutex_unlock(&spool->lock);
}

bool spool_is_well(Spool *spool, Error *error) {
    pthread_mutex_lock(&spool->lock);
    const bool well = !spool->failing;
    if (!well)
        *error = spool->error;
    pthread_mutex_unlock(&spool->lock);
    return well;
}

void spool_stop(Spool *spool) {
    if (!spool->running)
        return;
    pthread_mutex_lock(&spool->lock);
    spool->stopping = true;
    pthread_cond_broadcast(&spool->changed);
    pthread_mutex_unlock(&spool->lock);
    pthread_join(spool->thread, NULL);
    pthread_cond_destroy(&spool->changed);
    pthread_mutex_destroy(&spool->lock);
    spool->running = false;
}

void spool_close(Spool *spool) {
    spool_stop(spool);
    segments_free(&spool->segments);
    bytes_free(&spool->taken.records);
    bytes_free(&spool->waiting.records);
    *spool = (Spool){0};
}
