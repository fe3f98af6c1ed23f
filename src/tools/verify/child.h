// Runs this very program as a child, and passes on a request to stop.
#pragma once

#include <signal.h>

#include "base/process.h"

// While this is open, SIGINT, SIGTERM and SIGHUP wait to be asked for, so they cut no write short.
typedef struct {
    sigset_t stops, former;
    int caught; // the first of them, or 0
} Signals;

void signals_hold(Signals *signals);
int signals_caught(Signals *signals);
void signals_release(Signals *signals);

// `words` begins with the program's name. It runs in `folder`, where its standard error is added to
// commands.log. Fails only if it cannot be started. Free `finished` in any case.
bool child_run(const StringList *words, const char *folder, Signals *signals, Finished *finished,
               Error *error);
