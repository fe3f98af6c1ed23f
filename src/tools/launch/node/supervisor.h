// Runs a node's processes to their end: passes on their output and its own signals, and makes one
// exit status of theirs.
#pragma once

#include <signal.h>

#include "base/process.h"
#include "tools/launch/node/log.h"

typedef struct {
    char *name;        // as "rank 3"
    bool is_rank_zero; // it speaks for the job, so its lines carry no name
    StringList command, environment;
} ChildSpec;

typedef struct {
    ChildSpec *children;
    size_t count;
    const char *banner;
    int stop_signal, kill_signal; // that ask a child to save and stop, and that end it at once
    double grace;                 // seconds that they have to stop
    double failure_grace;         // seconds that the others have once one has failed
    const LogSettings *log;       // NULL for none
    const char *termination_log;  // a file that, if it exists, gets the reason for a failure
    const Notes *output;          // gets every line
    const StringList *recipe_env; // its private values are masked in those lines
} SupervisorConfig;

// Those that ask for an orderly stop.
void stop_signals(sigset_t *signals);

// Returns the exit status. It reaps any child of this process, as PID 1 must. The caller must have
// no other thread.
int supervise(const SupervisorConfig *supervision);

// Cut to what Kubernetes keeps. It creates no file.
void write_termination_log(const char *path, const char *words);
