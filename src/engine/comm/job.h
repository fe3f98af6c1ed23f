// The ranks of a run, and which of them share a host, with its cores and memory.
#pragma once

#include "base/host.h"
#include "engine/comm/collectives.h"

typedef struct {
    HostName host;
    uint64_t cores; // see host_affinity()
} Placement;

typedef struct {
    Comm comm;
    Placement *placements; // of each rank
} Job;

// Collective. Without a transport the job is this process alone.
Job job_open(Transport *transport);
void job_close(Job *job);

// Rank 0 speaks for the job, and keeps its folder.
static inline bool job_leads(const Job *job) {
    return job->comm.rank == 0;
}

// Collective: the sum over the ranks on this one's host.
double job_host_total(Job *job, double value);

// How many earlier ranks are on this one's host.
int job_host_place(const Job *job);

// How many ranks may run on just the cores that this one may, itself included.
int job_core_sharers(const Job *job);

// The largest size of block, counted from rank 0, in which the ranks always share a host.
int job_host_block(const Job *job);
