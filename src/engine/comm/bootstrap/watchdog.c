#include "engine/comm/bootstrap/watchdog.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/util.h"
#include "engine/comm/bootstrap/heartbeat.h"
#include "engine/comm/bootstrap/launcher_env.h"

// A line carries beats, and at the end perhaps a fault: text, and then a newline. A busy beat says
// that its rank has worked since the last; from rank 0, that any has.
enum { IDLE_BEAT = 1, BUSY_BEAT = 2 };
enum { FAULT_SIZE = 512, POLL_MILLISECONDS = 50, FAREWELL_MICROSECONDS = 300000 };

typedef struct {
    double heard;
    char fault[FAULT_SIZE];
    size_t length;
} Line;

struct Watch {
    Job *job;
    Vitals *vitals;
    Alarm alarm;
    pthread_t thread;
    atomic_bool relaxed, stopping;
    int *sockets;
    struct pollfd *polls; // these two are for each rank
    Line *lines;

    // `now` leaves out any time for which this process was suspended.
    double now, clock, timeout, beat_sent, pulse_felt, others_busy;
    long long pulse;
};

static void tell_all(const Watch *watch, const char *bytes, size_t count) {
    for (int rank = 0; rank < watch->job->comm.size; rank++) {
        if (watch->polls[rank].fd >= 0)
            send(watch->polls[rank].fd, bytes, count, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
}

// Stays a moment, so that the others report it before the launcher sees an exit and kills them.
static void end_job(const Watch *watch, const char *fault) {
    char line[FAULT_SIZE + 1];
    tell_all(watch, line, (size_t)snprintf(line, sizeof line, "%s\n", fault));
    watch->alarm.report(watch->job->comm.rank, fault);
    usleep(FAREWELL_MICROSECONDS);
    watch->alarm.give_up();
}

static void blame(const Watch *watch, int rank, const char *what, double seconds) {
    char fault[FAULT_SIZE], duration[64] = "";
    if (seconds > 0)
        snprintf(duration, sizeof duration, " for %g s (see parallel.timeout)", seconds);
    snprintf(fault, sizeof fault, "rank %d on %s %s%s", rank,
             watch->job->placements[rank].host.text, what, duration);
    end_job(watch, fault);
}

static void hear(Watch *watch, int rank) {
    Line *line = &watch->lines[rank];
    char bytes[FAULT_SIZE];
    const ssize_t count = recv(watch->polls[rank].fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
        return;
    if (count <= 0 && watch->relaxed)
        watch->polls[rank].fd = -1;
    else if (count <= 0)
        blame(watch, rank,
              count == 0 || errno == ECONNRESET || errno == EPIPE ? "has died" : "has been cut off",
              0);
    line->heard = watch->now;
    for (ssize_t i = 0; i < count; i++) {
        if (bytes[i] == '\n')
            end_job(watch, line->fault);
        else if (bytes[i] == BUSY_BEAT)
            watch->others_busy = watch->now;
        else if (bytes[i] != IDLE_BEAT && line->length + 1 < FAULT_SIZE)
            line->fault[line->length++] = bytes[i];
    }
}

static void look_for_faults(const Watch *watch) {
    const double timeout = watch->timeout, idle = watch->now - watch->pulse_felt;
    const int by_host = watch->vitals->awaited, unreachable = watch->vitals->unreachable;
    const int awaited = by_host != NO_RANK ? by_host : watch->vitals->gpu_awaited;
    const char *failure = watch->vitals->failure;
    for (int rank = 0; rank < watch->job->comm.size; rank++) {
        if (watch->polls[rank].fd >= 0 && watch->now - watch->lines[rank].heard > timeout)
            blame(watch, rank, "has stopped or been cut off: it has been silent", timeout);
    }
    if (failure)
        blame(watch, watch->job->comm.rank, failure, 0);
    if (unreachable != NO_RANK)
        blame(watch, unreachable, "cannot be reached: a message has failed", 0);
    if (awaited == NO_RANK && idle > timeout && watch->pulse == watch->vitals->pulse)
        blame(watch, watch->job->comm.rank, "has stalled: it has done nothing", timeout);
    // Later than the others, which know better who is at fault.
    if (awaited != NO_RANK && fmin(idle, watch->now - watch->others_busy) > 2 * timeout)
        blame(watch, awaited, "does not answer, and no rank has done anything", 2 * timeout);
}

static void tick(Watch *watch) {
    const double clock = monotonic_seconds(), timeout = watch->vitals->timeout;
    const long long pulse = watch->vitals->pulse;
    watch->now += fmin(clock - watch->clock, fmin(timeout / 4, 1));
    watch->clock = clock;
    if (pulse != watch->pulse || timeout != watch->timeout)
        watch->pulse_felt = watch->now;
    watch->pulse = pulse;
    watch->timeout = timeout;
}

static void *keep_watch(void *context) {
    static const double BEAT_SECONDS = 0.2;
    Watch *watch = context;
    // The others hear only rank 0, and poll() refuses a list beyond their limit on open files.
    const int ranks = job_leads(watch->job) ? watch->job->comm.size : 1;
    while (!watch->stopping) {
        const int ready = poll(watch->polls, (nfds_t)ranks, POLL_MILLISECONDS);
        tick(watch);
        for (int rank = 0; ready > 0 && rank < ranks; rank++) {
            if (watch->polls[rank].revents)
                hear(watch, rank);
        }
        look_for_faults(watch);
        if (watch->now - watch->beat_sent >= BEAT_SECONDS) {
            const double busy = job_leads(watch->job) ? fmax(watch->pulse_felt, watch->others_busy)
                                                      : watch->pulse_felt;
            tell_all(watch, &(char){busy > watch->beat_sent ? BUSY_BEAT : IDLE_BEAT}, 1);
            watch->beat_sent = watch->now;
        }
    }
    return NULL;
}

Watch *watch_start(Job *job, Alarm alarm, const Notes *notes) {
    const size_t ranks = (size_t)job->comm.size;
    Watch *watch = allocate(1, sizeof *watch);
    *watch = (Watch){job,
                     &job->comm.transport->vitals,
                     alarm,
                     .sockets = lifelines_connect(job),
                     .polls = allocate(ranks, sizeof(struct pollfd)),
                     .lines = allocate(ranks, sizeof(Line))};
    if (!watch->sockets)
        note(notes, "not every rank can reach rank 0 by TCP, so a fault will take twice "
                    "parallel.timeout to find, and may be blamed on another rank");
    for (size_t rank = 0; rank < ranks; rank++)
        watch->polls[rank] = (struct pollfd){watch->sockets ? watch->sockets[rank] : -1, POLLIN};
    watch->vitals->timeout = START_UP_SECONDS;
    watch->clock = monotonic_seconds();
    REQUIRE(pthread_create(&watch->thread, NULL, keep_watch, watch) == 0);
    return watch;
}

void watch_relax(Watch *watch) {
    Comm *comm = &watch->job->comm;
    comm_barrier(comm);
    watch->relaxed = true;
    comm_barrier(comm);
}

void watch_stop(Watch *watch) {
    watch->stopping = true;
    pthread_join(watch->thread, NULL);
    lifelines_close(watch->sockets, watch->job->comm.size);
    free(watch->polls);
    free(watch->lines);
    free(watch);
}
