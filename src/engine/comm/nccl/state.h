// What the files of the transport on NCCL share.
//
// An NCCL kernel spins until its peers' kernels run. Meanwhile the host may block on it anywhere:
// CUDA may wait for all kernels before it loads a new one or allocates, and streams may share a
// queue. NCCL itself blocks while two ranks first connect. None of that can deadlock, since all
// exchanges are started in one order (engine/comm/transport.h): the earliest that has not ended has
// all its ranks, and waits for nothing later. NCCL promises as much only with
// NCCL_LAUNCH_ORDER_IMPLICIT, which set_transport_defaults() sets.
#pragma once

#include <nccl.h>
#include <pthread.h>

#include "engine/comm/bootstrap/watchdog.h"
#include "engine/comm/nccl/channels.h"

// NCCL runs a communicator's operations in turn, so what is to overlap needs a line of its own.
typedef struct {
    Channel channel;
    Group group;
    ncclComm_t comm;
    cudaStream_t stream;
} Communicator;

// An exchange on a device's channel.
typedef struct {
    cudaEvent_t ready; // the ops before it have ended
    cudaEvent_t done;
    atomic_int peer;
} NcclLaunch;

// The host may be so many launches ahead of the oldest that has not ended. That is often a
// pipeline's receive, behind which come all of a chunk's, two for each sharded weight.
enum { MAX_COMMUNICATORS = 16, LAUNCH_RING = 2048 };

typedef struct {
    Transport transport;
    Comm host; // on the job's transport, which may be this one
    RankHealth *health;
    Alarm handler;
    int gpu;

    Communicator communicators[MAX_COMMUNICATORS];
    int communicator_count;
    pthread_mutex_t lock; // guards the lines: a communicator is for one thread at a time

    NcclLaunch launches[LAUNCH_RING];
    atomic_llong launched;

    // The exchange that is open.
    const Communicator *communicator;
    Message *messages, *pieces;
    int count, capacity;

    char *staging; // pinned, so that NCCL's kernels can reach it
    int64_t staging_bytes;

    pthread_t monitor;
    atomic_bool leaving;
} Nccl;

void *nccl_monitor(void *nccl);

// On failure they never return. `peer` may be NO_RANK.
void nccl_check(Nccl *nccl, ncclResult_t status, const char *call, int peer);
void nccl_check_cuda(Nccl *nccl, cudaError_t status, const char *call);

#define CALL_NCCL(nccl, peer, function, ...) \
    nccl_check(nccl, function(__VA_ARGS__), #function, peer)
#define CALL_CUDA(nccl, function, ...) nccl_check_cuda(nccl, function(__VA_ARGS__), #function)
