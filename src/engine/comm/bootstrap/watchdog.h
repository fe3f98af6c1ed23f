// A thread that finds a rank that has died, stalled or been cut off, and ends every rank with its
// name.
//
// Heartbeats go both ways on each lifeline, so both sides of a cut miss them. Each rank also
// watches its own vitals. Rank 0 passes on whatever is found.
#pragma once

#include "engine/comm/job.h"

typedef struct Watchdog Watchdog;

// Both are called from the watch's thread.
typedef struct {
    void (*report)(int rank, const char *fault);
    void (*give_up)(void); // must not return
} Alarm;

// Collective. The job and its transport must outlast the watch.
Watchdog *watchdog_start(Job *job, Alarm handler, const Notes *notes);

// Collective, when all work is done and said: from its return on, a rank may exit.
void watchdog_relax(Watchdog *watchdog);
void watchdog_stop(Watchdog *watchdog);
