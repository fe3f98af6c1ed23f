#include "base/backoff.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/host.h"
#include "base/text.h"

double backoff_next(Backoff *backoff) {
    // 64 random bits scaled by 2^-64 are uniform between 0 and 1.
    const double seconds = backoff->seconds * (1 - ldexp((double)entropy_bits(), -64) / 3);
    backoff->seconds = fmin(2 * backoff->seconds, backoff->longest);
    backoff->retries++;
    return seconds;
}

void sleep_with_keepalive(double seconds, const Notes *notes) {
    const int slices = (int)ceil(seconds / 0.2);
    for (int i = 0; i < slices; i++) {
        usleep((useconds_t)ceil(1e6 * seconds / slices));
        watchdog_keepalive(notes);
    }
}

void backoff_wait(Backoff *backoff, double deadline) {
    sleep_with_keepalive(fmin(backoff_next(backoff), fmax(deadline - monotonic_seconds(), 0)),
                         NULL);
}

bool backoff_retry(Backoff *backoff, const Notes *notes) {
    if (backoff->retries >= BACKOFF_RETRIES)
        return false;
    sleep_with_keepalive(backoff_next(backoff), notes);
    return true;
}

bool seconds_variable_read(const char *name, double fallback, double *seconds, Error *error) {
    const char *text = getenv(name);
    *seconds = 0;
    if (text && *text && (!text_to_real(text, seconds) || *seconds < 0))
        return fail_input(error, "%s must be a number of seconds, not '%s'", name, text);
    *seconds = *seconds > 0 ? *seconds : fallback;
    return true;
}

bool retry_seconds_read(double *seconds, Error *error) {
    return seconds_variable_read(RETRY_VARIABLE, 0, seconds, error);
}
