// Commands that may run as the ranks of a job.
#pragma once

#include <signal.h>

#include "cli/console.h"
#include "comm/job.h"

// The one mutable global: a signal handler can be given nothing else.
extern volatile sig_atomic_t stop_signal;

// Joins the job if a launcher started one, and silences the console of every rank but the first.
int run_as_rank(int (*run)(Console *, Job *, int count, char **arguments), Console *console,
                int count, char **arguments);
