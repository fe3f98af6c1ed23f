// Jobs whose ranks are processes on this host, with a GPU each.
#pragma once

#include "support/process.h"

// Skips the test if there are fewer. Returns how many there are.
int require_gpus(int count);

enum { MAX_JOB_RANKS = 8 };

typedef struct {
    int size;
    Process ranks[MAX_JOB_RANKS];
} LaunchedJob;

// They meet through the rendezvous. The command may begin with variables, as for `env`, and has
// its rank in place of each '#'.
LaunchedJob launch_ranks(int size, const char *command);

// Returns all their output, having checked each exit status.
const char *finish_ranks(const LaunchedJob *job, int status);
