#include "comm/mpi/watch.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/util.h"

enum { TAG_BEAT, TAG_LAST_BEAT, TAG_FAULT, FAULT_SIZE = 320 };

static const double BEAT_SECONDS = 0.1, LONGEST_TICK = 1, FAREWELL_SECONDS = 0.3;
static const double FIRST_TIMEOUT = 600; // until the recipe is read
// Open MPI kills the other ranks a second after its SIGTERM, so they must speak before that.
static const double SUSPICIOUS_SILENCE = 0.6;

static int neighbour(const Watch *watch, int step) {
    return (watch->transport->rank + watch->transport->size + step) % watch->transport->size;
}

void watch_open(Watch *watch, Transport *transport, const Alarm *alarm) {
    *watch = (Watch){.alarm = *alarm,
                     .transport = transport,
                     .hosts = allocate((size_t)transport->size, sizeof(HostName)),
                     .beat = MPI_REQUEST_NULL,
                     .timeout = FIRST_TIMEOUT,
                     .awaited = -1};
    const HostName own = host_name();
    MPI_Comm_dup(MPI_COMM_WORLD, &watch->ring);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, watch->hosts, sizeof own, MPI_BYTE, watch->ring);
    MPI_Comm_set_errhandler(watch->ring, MPI_ERRORS_RETURN);
    watch->clock = monotonic_seconds();
}

// Stays a moment, so that the news gets out, and so that the others print it before the launcher
// sees an exit and kills them.
static void end(Watch *watch, const char *fault) {
    watch->alarm.warn(watch->transport->rank, fault);
    for (const double start = monotonic_seconds(); monotonic_seconds() - start < FAREWELL_SECONDS;
         usleep(1000))
        MPI_Iprobe(MPI_ANY_SOURCE, TAG_FAULT, watch->ring, &(int){0}, MPI_STATUS_IGNORE);
    watch->alarm.give_up();
}

static void describe(char fault[FAULT_SIZE], const Watch *watch, int rank, const char *what) {
    snprintf(fault, FAULT_SIZE, "rank %d on %s %s", rank, watch->hosts[rank].text, what);
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): it knows of no way to end a request but
// waiting
void watch_blame(Watch *watch, int rank, const char *what) {
    char fault[FAULT_SIZE] = "";
    describe(fault, watch, rank, what);
    for (int other = 0; other < watch->transport->size; other++) {
        MPI_Request request;
        if (other != watch->transport->rank && other != rank &&
            MPI_Isend(fault, FAULT_SIZE, MPI_CHAR, other, TAG_FAULT, watch->ring, &request) ==
                MPI_SUCCESS)
            MPI_Request_free(&request);
    }
    end(watch, fault);
}

// False if the last one is still on its way.
static bool send_beat(Watch *watch, int tag) {
    int gone;
    if (MPI_Test(&watch->beat, &gone, MPI_STATUS_IGNORE) != MPI_SUCCESS ||
        (gone && MPI_Isend(NULL, 0, MPI_CHAR, neighbour(watch, 1), tag, watch->ring,
                           &watch->beat) != MPI_SUCCESS))
        watch_blame(watch, neighbour(watch, 1), "cannot be reached");
    return gone;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

static void listen_to_ring(Watch *watch) {
    int found;
    MPI_Status status;
    while (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, watch->ring, &found, &status) == MPI_SUCCESS &&
           found) {
        char fault[FAULT_SIZE] = "";
        MPI_Recv(fault, FAULT_SIZE, MPI_CHAR, status.MPI_SOURCE, status.MPI_TAG, watch->ring,
                 MPI_STATUS_IGNORE);
        if (status.MPI_TAG == TAG_FAULT)
            end(watch, fault);
        watch->beat_heard = watch->now;
        watch->last_beat_heard |= status.MPI_TAG == TAG_LAST_BEAT;
    }
}

static void blame_for_time(Watch *watch, int rank, const char *before, double seconds) {
    char what[FAULT_SIZE / 2];
    snprintf(what, sizeof what, "%s for %g s (see parallel.timeout)", before, seconds);
    watch_blame(watch, rank, what);
}

static void look_for_faults(Watch *watch) {
    const double silence = watch->last_beat_heard ? 0 : watch->now - watch->beat_heard;
    if (silence > watch->timeout)
        blame_for_time(watch, neighbour(watch, -1),
                       "is dead, stopped or cut off: it has been silent", watch->timeout);
    if (watch->now - watch->pulse_felt > watch->timeout)
        blame_for_time(watch, watch->transport->rank, "has stalled: it has done nothing",
                       watch->timeout);
    // Later than those two, which know better who is at fault.
    if (watch->awaited >= 0 && watch->now - watch->wait_began > 2 * watch->timeout)
        blame_for_time(watch, watch->awaited, "has kept another rank waiting", 2 * watch->timeout);
    if (*watch->alarm.stop_signal && silence > SUSPICIOUS_SILENCE && !watch->warned) {
        char fault[FAULT_SIZE];
        describe(fault, watch, neighbour(watch, -1), "has gone silent, and may have died");
        watch->alarm.warn(watch->transport->rank, fault);
        watch->warned = true;
    }
}

static void tick(Watch *watch) {
    const double clock = monotonic_seconds();
    watch->now += fmin(clock - watch->clock, fmin(LONGEST_TICK, watch->timeout / 4));
    watch->clock = clock;
    const long long pulse = atomic_load(&watch->transport->pulse);
    if (pulse != watch->pulse || watch->awaited >= 0)
        watch->pulse_felt = watch->now;
    watch->pulse = pulse;
}

void watch_poll(Watch *watch) {
    tick(watch);
    if (watch->now - watch->beat_sent < BEAT_SECONDS)
        return;
    watch->beat_sent = watch->now;
    send_beat(watch, TAG_BEAT);
    listen_to_ring(watch);
    look_for_faults(watch);
}

void watch_close(Watch *watch) {
    watch->awaited = neighbour(watch, -1);
    watch->wait_began = watch->now;
    int gone = false;
    for (bool sent = false; !gone || !watch->last_beat_heard; usleep(100)) {
        tick(watch);
        sent = sent || send_beat(watch, TAG_LAST_BEAT);
        if (sent)
            MPI_Test(&watch->beat, &gone, MPI_STATUS_IGNORE);
        listen_to_ring(watch);
        look_for_faults(watch);
    }
    MPI_Comm_free(&watch->ring);
    free(watch->hosts);
}
