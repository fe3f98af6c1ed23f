// ranks.json: where each rank of a job ran, and what it used beside what was planned.
#pragma once

#include "train/saver.h"

// Collective. `bytes_sent` is of this rank's latest step, which was in `stage`.
bool roster_write(Job *job, const Saver *saver, Stage stage, int64_t bytes_sent, Error *error);
