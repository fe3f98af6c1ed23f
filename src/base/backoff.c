#include "base/backoff.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/entropy.h"
#include "base/host.h"
#include "base/text.h"

double backoff_next(Backoff *backoff) {
    uint16_t luck = 0;
    entropy_fill(&luck, sizeof luck);
    const double seconds = backoff->seconds * (1 - 0.5 * luck / UINT16_MAX);
    backoff->seconds = fmin(2 * backoff->seconds, backoff->longest);
    return seconds;
}

void backoff_wait(Backoff *backoff, double deadline) {
    const double end = fmin(monotonic_seconds() + backoff_next(backoff), deadline);
    for (double left; (left = end - monotonic_seconds()) > 0;)
        usleep((useconds_t)(1e6 * fmin(left, 0.5)));
}

bool retry_seconds_read(double *seconds, Error *error) {
    const char *text = getenv(RETRY_VARIABLE);
    *seconds = 0;
    return !text || !*text || (text_to_real(text, seconds) && *seconds >= 0) ||
           fail_input(error, RETRY_VARIABLE " must be a number of seconds, not '%s'", text);
}
