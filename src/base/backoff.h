// Exponential backoff with jitter, for retrying an operation that may fail for a while.
#pragma once

#include "base/error.h"

// `seconds` is the next pause. It doubles after each retry, up to `longest`.
typedef struct {
    double seconds, longest;
    int retries; // the pauses so far
} Backoff;

// How many times an operation without a deadline is retried.
enum { BACKOFF_RETRIES = 5 };

// The backoff for failed storage calls. Its five pauses add up to at least 3 seconds.
#define STORAGE_BACKOFF ((Backoff){0.15, 2.4})

// Returns the next pause. Up to a third is taken off at random, so that ranks that failed together
// do not retry together.
double backoff_next(Backoff *backoff);

// Sleeps for the next pause, or until the deadline, which is in monotonic_seconds().
void backoff_wait(Backoff *backoff, double deadline);

// Sleeps for the next pause and returns true, unless BACKOFF_RETRIES have been used up.
bool backoff_retry(Backoff *backoff, const Notes *notes);

// Sleeps, and meanwhile calls watchdog_keepalive() so that the watchdog does not report a hang.
void sleep_with_keepalive(double seconds, const Notes *notes);

// In a job that a scheduler starts, some failures are likely to be transient: the network is not up
// yet, or a process of the previous attempt is still running. This variable sets how many seconds
// such failures are retried for. It is 0 by default, and `moxie node` sets it.
#define RETRY_VARIABLE "MOXIE_RETRY_SECONDS"

bool retry_seconds_read(double *seconds, Error *error);

// Reads seconds from an environment variable. Gives `fallback` if it is unset, empty or 0.
bool seconds_variable_read(const char *name, double fallback, double *seconds, Error *error);
