// How ranks that no MPI launcher started find each other. They meet at rank 0, which hands those
// who know the job's secret one thing, NCCL's id, once all are there.
#pragma once

#include "base/error.h"
#include "engine/comm/bootstrap/session.h"

typedef struct {
    Credentials own;
    const char *host; // of rank 0: a name or an address
    int port;
    double seconds; // the time limit
    int local_rank;
    double retry_seconds; // for which the last attempt may still hold the port, or a seat
} Rendezvous;

typedef struct {
    char bytes[128];
} JobId;

// Whether the environment makes this process one of several that are to meet so.
bool rendezvous_wanted(void);

// From RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR, MASTER_PORT,
// MOXIE_JOB_SECRET, MOXIE_JOIN_TIMEOUT and MOXIE_RETRY_SECONDS.
bool rendezvous_read(Rendezvous *rendezvous, Error *error);

// Whether the ranks meet on a loopback address.
bool rendezvous_on_one_host(const Rendezvous *rendezvous);

// Rank 0 brings the id, and the others get it.
bool rendezvous_meet(const Rendezvous *rendezvous, JobId *id, const Notes *notes, Error *error);
