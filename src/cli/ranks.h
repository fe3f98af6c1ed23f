// Joining and leaving a multi-rank job, for the commands that can run under a launcher.
#pragma once

#include "cli/console.h"
#include "engine/comm/bootstrap/watchdog.h"
#include "engine/comm/job.h"

// This process's membership of a job. It must not be moved once it is open.
typedef struct {
    Job job;
    Transport *transport; // NULL for a single rank
    Watchdog *watchdog;
    Notes console_notes; // what the console had before the session wrapped its notes
} RankSession;

// Joins the job that a launcher or the environment names, or else runs as a single rank. It
// silences the console of every rank except rank 0. Close the session only if this succeeds.
bool rank_session_open(RankSession *session, Console *console, Error *error);
void rank_session_close(RankSession *session, Console *console);
