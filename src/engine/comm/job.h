// The ranks of a job and their placement: which of them share a host, and which share cores.
#pragma once

#include "base/host.h"
#include "engine/comm/collectives.h"

typedef struct {
    HostName host;
    uint64_t cores; // identifies the CPU affinity mask; see host_affinity()
} Placement;

typedef struct {
    Comm comm;
    Placement *placements; // indexed by rank
} Job;

// Collective. Without a transport the job is this process alone.
Job job_open(Transport *transport);
void job_close(Job *job);

// Rank 0 prints the job's output, and manages the run's folder.
static inline bool job_is_rank_zero(const Job *job) {
    return job->comm.rank == 0;
}

// Collective. Returns the sum of `value` over the ranks on this rank's host.
double job_host_sum(Job *job, double value);

// This rank's index among the ranks on its host.
int job_local_rank(const Job *job);

// The number of ranks on this host, including this one, that have this rank's CPU affinity.
int job_ranks_sharing_cores(const Job *job);

// The largest n such that every aligned block of n consecutive ranks is on a single host.
int job_ranks_per_host(const Job *job);
