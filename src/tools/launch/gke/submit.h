// Handing a job to the cluster that kubectl is set to.
#pragma once

#include "tools/launch/gke/job.h"

// Returns what to tell the user, which the caller frees, or NULL.
char *gke_submit(const GkeJob *job, const char *manifest, const Notes *notes, Error *error);
