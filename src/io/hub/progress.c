#include "io/hub/progress.h"

#include <math.h>

#include "base/host.h"
#include "base/text.h"

enum { FIRST_SECONDS = 2, MAX_SECONDS = 30 };

DownloadProgress download_progress_begin(const Notes *notes, const char *file, int64_t size,
                                         int64_t held) {
    return (DownloadProgress){notes, file, size, monotonic_seconds(), FIRST_SECONDS, held};
}

void download_progress_update(DownloadProgress *p, int64_t held) {
    const double now = monotonic_seconds();
    if (now - p->noted < p->interval)
        return;
    const double rate = (double)(held - p->held_then) / (now - p->noted);
    if (p->size < 0 || rate <= 0)
        note(p->notes, "%s: %s so far", p->file, format_bytes((double)held).text);
    else
        note(p->notes, "%s: %s of %s at %s/s, %s left", p->file, format_bytes((double)held).text,
             format_bytes((double)p->size).text, format_bytes(rate).text,
             format_duration((double)(p->size - held) / rate).text);
    p->noted = now;
    p->interval = fmin(2 * p->interval, MAX_SECONDS);
    p->held_then = held;
}
