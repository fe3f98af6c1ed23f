// ranks.json: where each rank of a job ran, and what it used beside what was planned.
#pragma once

#include "base/text.h"
#include "run/train/async_save.h"

// Collective. `steps` are this job's, and `bytes_sent` is of this rank's in the last of them.
bool rank_report_write(Job *job, const Saver *saver, Range steps, int64_t bytes_sent, Error *error);

// A new reference to that of a run's folder, or NULL.
json_t *rank_report_read(const char *folder, Error *error);

// Of this machine's CPU, or of this rank's GPU. The caller frees it.
char *processor_name(DeviceKind device);
