// Changes a log of segments in the ways that a bucket allows: a file is written whole and once, or
// is removed. Each of these may fail or be killed at any point, and be called again.
#pragma once

#include "io/storage/segments.h"

// Makes the folder, and clears what a killed writer left unfinished.
bool segments_prepare(Segments *segments, Error *error);

// `records` holds those steps.
bool segments_add(Segments *segments, const Bytes *records, int64_t first, int64_t last,
                  Error *error);

// Replaces the log by the steps up to `last` of a plain file.
bool segments_import(Segments *segments, const char *path, int64_t last, Error *error);
bool segments_export(const Segments *segments, const char *path, Error *error);

bool segments_drop_after(Segments *segments, int64_t step, Error *error);

// Merges the newest small segments once they hold 8 times the oldest of them. So each byte is
// written a few times at most, and the count grows by one for every 4 MiB or more.
bool segments_compact(Segments *segments, Error *error);

// Removes those that are replaced, unless they are among the newest `spared`.
void segments_sweep(Segments *segments, size_t spared);

// With their folder. Until the last is gone, segments_last_step() stays the same.
bool segments_remove_all(Segments *segments, Error *error);
