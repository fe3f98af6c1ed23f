// Supervises a node's processes. It forwards their output, forwards stop signals to them, and
// combines their exit statuses into one.
#pragma once

#include <signal.h>

#include "base/process.h"
#include "tools/launch/node/log.h"

typedef struct {
    char *name;        // such as "rank 3"
    bool is_rank_zero; // the child is rank 0 or launches it, so its lines get no name prefix
    StringList command, environment;
} ChildSpec;

typedef struct {
    ChildSpec *children;
    size_t count;
    const char *banner;           // the first line of output, or NULL
    int stop_signal, kill_signal; // the first asks a child to save and stop; the second ends it
    double grace;                 // the seconds that children have to stop
    double failure_grace;         // the seconds that the other children have after one fails
    const LogSettings *log;       // NULL for no log
    const char *termination_log;  // if this file exists, the reason for a failure is written to it
    const Notes *output;          // receives every line
    // The variables in the recipe's `env`. The values of its private variables (see
    // config/variables.h) are masked in the output.
    const StringList *recipe_env;
} SupervisorConfig;

// The stop signals ask a job to finish its step, save and exit. They are SIGTERM, SIGINT, SIGUSR1
// and, unless it is ignored, SIGHUP. These functions list them, and install a handler for them.
void stop_signals(sigset_t *signals);
void catch_stop_signals(void (*handler)(int));

// Starts the children, waits until they have exited, and returns their combined exit status. It
// also reaps any other child of this process, because PID 1 in a container inherits orphaned
// processes. The caller must have only one thread.
int supervise(const SupervisorConfig *config);

// Writes the message to the file from which Kubernetes reads why a container failed, truncated to
// the size that Kubernetes keeps. If the file does not exist, this does nothing.
void write_termination_log(const char *path, const char *message);
