// Takes a log's records from the training thread, and has a thread of its own write them as
// segments. So a slow bucket holds up only those who ask to wait, and a failing one loses nothing.
#pragma once

#include <pthread.h>

#include "io/storage/segments.h"

typedef struct {
    Bytes records;
    int64_t first, last; // both 0 if there are none
} PendingRecords;

// It must not move once started.
typedef struct {
    Segments segments;    // the thread's, while it runs
    PendingRecords taken; // likewise
    double interval_s;
    bool running;
    pthread_t thread;

    pthread_mutex_t lock; // of all that follows
    pthread_cond_t changed;
    PendingRecords waiting;
    int64_t asked, answered; // counts of requests for a flush
    bool stopping;
    bool failing; // whether the last flush failed
    Error error;  // and why
} AsyncWriter;

// Its `segments` must be listed and prepared.
bool async_writer_start(AsyncWriter *async_writer, double interval_s, Error *error);

void async_writer_add(AsyncWriter *async_writer, const Bytes *records, int64_t step);

// Asks for a flush now. async_writer_wait() then returns once it has been tried.
void async_writer_ask(AsyncWriter *async_writer);
void async_writer_wait(AsyncWriter *async_writer);

// Whether the last flush succeeded.
bool async_writer_is_well(AsyncWriter *async_writer, Error *error);

// Ends the thread without a flush, which leaves `segments` to the caller.
void async_writer_stop(AsyncWriter *async_writer);
void async_writer_close(AsyncWriter *async_writer);
