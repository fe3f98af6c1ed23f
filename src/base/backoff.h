// Exponential backoff with jitter, for retrying an operation that may fail for a while.
#pragma once

#include "base/error.h"

// `seconds` is the delay before the next retry. It doubles after each retry, up to `longest`.
typedef struct {
    double seconds, longest;
    int retries; // the number of retries so far
} Backoff;

// How many times an operation without a deadline is retried.
enum { BACKOFF_RETRIES = 5 };

// The backoff for failed file system calls. Its five delays add up to at least 3 seconds.
#define STORAGE_BACKOFF ((Backoff){0.15, 2.4})

// Returns the next delay in seconds, and counts one retry. The delay is shortened at random by up
// to a third, so that ranks that failed together do not retry together.
double backoff_next(Backoff *backoff);

// Sleeps for the next delay, but not past `deadline`, which is a time on the monotonic_seconds()
// clock.
void backoff_wait(Backoff *backoff, double deadline);

// Sleeps for the next delay and returns true. If there have already been BACKOFF_RETRIES retries,
// it returns false without sleeping.
bool backoff_retry(Backoff *backoff, const Notes *notes);

// Sleeps, and meanwhile calls watchdog_keepalive() so that the watchdog does not report a hang.
void sleep_with_keepalive(double seconds, const Notes *notes);

// In a job that a scheduler starts, some failures are likely to be transient: the network is not up
// yet, or a process from before the job's restart is still running. This environment variable sets
// for how many seconds such failures are retried. It is 0 by default. `moxie node`, which starts
// the ranks of such a job, sets it to 45 unless it is already set.
#define RETRY_VARIABLE "MOXIE_RETRY_SECONDS"

// Reads RETRY_VARIABLE from the environment.
bool retry_seconds_read(double *seconds, Error *error);

// Reads a number of seconds from the environment variable `name`. Sets `*seconds` to `fallback` if
// the variable is unset, empty or 0.
bool seconds_variable_read(const char *name, double fallback, double *seconds, Error *error);
