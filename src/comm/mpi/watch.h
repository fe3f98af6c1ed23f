// Finds a rank that has died, stalled or been cut off, and ends every rank with its name.
//
// Each rank sends heartbeats to the next in a ring, so whatever part of the job is cut off, some
// rank in each part misses them. A rank also watches its own pulse. Whoever finds a fault tells
// all that it can reach.
//
// Calls must not overlap each other, or any other call to MPI.
#pragma once

#include <mpi.h>

#include "base/host.h"
#include "comm/launch.h"

typedef struct {
    Alarm alarm;
    Transport *transport;
    MPI_Comm ring;
    HostName *hosts; // of each rank
    MPI_Request beat;
    bool warned, last_beat_heard;
    long long pulse;

    // `now` leaves out any time for which this process was suspended.
    double timeout, now, clock;
    double beat_sent, beat_heard, pulse_felt;
    int awaited; // a rank that this one has been waiting for since `wait_began`, or -1
    double wait_began;
} Watch;

// Both are collective.
void watch_open(Watch *watch, Transport *transport, const Alarm *alarm);
void watch_close(Watch *watch);

// To be called many times a second. It does not return if there is a fault.
void watch_poll(Watch *watch);

// "RANK on HOST `what`"
void watch_blame(Watch *watch, int rank, const char *what);
