// Tells the user how a download is going, soon at first and then less often.
#pragma once

#include "base/util.h"

typedef struct {
    const Notes *notes;
    const char *file;
    int64_t size; // -1 if unknown
    double noted, interval;
    int64_t held_then;
} DownloadProgress;

// `held` is the number of bytes that have arrived.
DownloadProgress download_progress_begin(const Notes *notes, const char *file, int64_t size,
                                         int64_t held);
void download_progress_update(DownloadProgress *progress, int64_t held);
