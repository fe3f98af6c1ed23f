// Pauses between tries of something that may fail for a while.
#pragma once

#include "base/error.h"

// Each pause is twice the last, up to the longest.
typedef struct {
    double seconds, longest;
} Backoff;

// Up to half is taken off at random, so that ranks that failed together do not return together.
double backoff_next(Backoff *backoff);

// Sleeps for the next pause, or until the deadline, which is in monotonic_seconds().
void backoff_wait(Backoff *backoff, double deadline);

// In a job that a scheduler starts, what would otherwise be a mistake is likely to pass: a network
// that is not there, or a port or rank that the last attempt still holds. This variable has the
// seconds for which these are tried again. It is 0 by default, and `moxie node` sets it.
#define RETRY_VARIABLE "MOXIE_RETRY_SECONDS"

bool retry_seconds_read(double *seconds, Error *error);
