// Readies a run's logs to go on after a step, whichever kind of storage they were written on. What
// a killed run wrote past its checkpoint is dropped. These too may be killed at any point.
#pragma once

#include "io/storage/segments.h"

// Leaves metrics.jsonl, if there are any metrics, and no segments.
bool resume_metrics_on_disk(const char *out, int64_t step, Error *error);

// These list the segments. Free them in any case.
bool resume_metrics_on_bucket(Segments *segments, const char *out, int64_t step, Lease *lease,
                              Error *error);
bool resume_events_on_disk(Segments *segments, const char *out, int64_t step, Error *error);
bool resume_events_on_bucket(Segments *segments, const char *out, int64_t step, Lease *lease,
                             Error *error);
