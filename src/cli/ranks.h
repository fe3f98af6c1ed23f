// Commands that may run as the ranks of a job.
#pragma once

#include "cli/console.h"
#include "engine/comm/job.h"

// Joins the job if a launcher or the environment names one, and silences the console of every rank
// but the first.
int run_as_rank(int (*run)(Console *, Job *, int count, char **arguments), Console *console,
                int count, char **arguments);
