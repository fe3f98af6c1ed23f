// Writes a log's records as segment files (segments.h) on a background thread. A slow bucket then
// delays only the callers that wait for a flush. If a write fails, its records are kept for the
// next attempt.
#pragma once

#include <pthread.h>

#include "io/storage/segments.h"

typedef struct {
    Bytes records;
    int64_t first, last; // their first and last steps; both 0 if there are no records
} PendingRecords;

// The struct must not be moved after async_writer_start(), because the thread holds a pointer to
// it.
typedef struct {
    Segments segments;    // owned by the thread while it runs
    PendingRecords taken; // the records being written; owned by the thread too
    double interval_s;    // the minimum seconds between writes, unless a flush is requested
    bool running;
    pthread_t thread;

    pthread_mutex_t lock; // guards the fields below
    pthread_cond_t changed;
    PendingRecords waiting;       // the records that the thread has not yet taken
    int64_t requested, attempted; // how many flushes have been requested, and attempted
    bool stopping;
    Error error; // why the last flush failed, or all zeros
} AsyncWriter;

// The caller must first call segments_list() and segments_prepare() on `segments`.
bool async_writer_start(AsyncWriter *writer, double interval_s, Error *error);

void async_writer_add(AsyncWriter *writer, const Bytes *records, int64_t step);

// Requests a flush now. async_writer_wait() returns once that flush has been attempted.
void async_writer_request_flush(AsyncWriter *writer);
void async_writer_wait(AsyncWriter *writer);

// Returns whether the last write succeeded, and if not, fills in `error`.
bool async_writer_check(AsyncWriter *writer, Error *error);

// Ends the thread without a flush. The caller may then use `segments` directly.
void async_writer_stop(AsyncWriter *writer);
void async_writer_close(AsyncWriter *writer);
