// Making and ending the transport on NCCL, and its lines.
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "engine/backend/cuda/cuda.h"
#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/nccl/state.h"

_Static_assert(sizeof(JobId) == sizeof(ncclUniqueId), "the rendezvous passes NCCL's id");

static const Communicator *add_communicator(Nccl *nccl, Channel channel, Group group,
                                            ncclUniqueId id) {
    REQUIRE(nccl->communicator_count < MAX_COMMUNICATORS);
    Communicator *communicator = &nccl->communicators[nccl->communicator_count];
    *communicator = (Communicator){channel, group};
    int lowest, highest;
    CALL_CUDA(nccl, cudaDeviceGetStreamPriorityRange, &lowest, &highest);
    CALL_CUDA(nccl, cudaStreamCreateWithPriority, &communicator->stream, cudaStreamNonBlocking,
              highest);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    config.maxCTAs = nccl_max_blocks(channel);
    pthread_mutex_lock(&nccl->lock);
    nccl->health->awaited = group_rank(group, !group.index);
    CALL_NCCL(nccl, NO_RANK, ncclCommInitRankConfig, &communicator->comm, group.size, id,
              group.index, &config);
    nccl->health->on_progress++;
    nccl->health->awaited = NO_RANK;
    nccl->communicator_count++;
    pthread_mutex_unlock(&nccl->lock);
    return communicator;
}

static void connect_group(Transport *transport, Channel channel, Group group) {
    Nccl *nccl = (Nccl *)transport;
    if (find_communicator(nccl, channel, group))
        return;
    ncclUniqueId id = {0};
    if (group.index == 0)
        CALL_NCCL(nccl, NO_RANK, ncclGetUniqueId, &id);
    comm_broadcast_in_group(&nccl->host, group, 0, &id, sizeof id);
    connect_peers(nccl, add_communicator(nccl, channel, group, id));
}

// Without `host` it carries the host's channel itself.
static Nccl *create(int rank, int size, Transport *host, Alarm handler) {
    Nccl *nccl = allocate(1, sizeof *nccl);
    nccl->transport = (Transport){rank,        size,           open_exchange,
                                  add_message, start_exchange, wait_for_exchange,
                                  RANK_IDLE,   connect_group};
    nccl->host = (Comm){host ? host : &nccl->transport, rank, size};
    nccl->host.transport->gpus = &nccl->transport;
    nccl->health = &nccl->host.transport->health;
    nccl->handler = handler;
    CALL_CUDA(nccl, cudaGetDevice, &nccl->gpu);
    for (NcclLaunch *l = nccl->launches; l < nccl->launches + LAUNCH_RING; l++) {
        CALL_CUDA(nccl, cudaEventCreateWithFlags, &l->ready, cudaEventDisableTiming);
        CALL_CUDA(nccl, cudaEventCreateWithFlags, &l->done, cudaEventDisableTiming);
    }
    REQUIRE(pthread_mutex_init(&nccl->lock, NULL) == 0 &&
            pthread_create(&nccl->monitor, NULL, nccl_monitor, nccl) == 0);
    return nccl;
}

bool nccl_attach(Job *job, Error *error) {
    Comm *comm = &job->comm;
    REQUIRE(comm->transport->health.timeout > 0); // the watch has the alarm
    const int local_rank = launched_local_rank(job_host_place(job));
    if (!comm_all_ok(comm, cuda_select(local_rank, error), error))
        return false;
    create(comm->rank, comm->size, comm->transport, (Alarm){0});
    return true;
}

bool nccl_meet(const Rendezvous *rendezvous, JobId *id, const Notes *notes, Error *error) {
    ncclUniqueId unique = {0};
    const ncclResult_t status = rendezvous->own.rank == 0 ? ncclGetUniqueId(&unique) : ncclSuccess;
    if (status != ncclSuccess)
        return fail_run(error, "NCCL cannot start: %s: %s", ncclGetErrorString(status),
                        ncclGetLastError(NULL));
    memcpy(id, &unique, sizeof unique);
    return rendezvous_meet(rendezvous, id, notes, error);
}

Transport *nccl_join(int rank, int size, const JobId *id, Alarm handler) {
    Nccl *nccl = create(rank, size, NULL, handler);
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof unique);
    add_communicator(nccl, CHANNEL_HOST, comm_world(&nccl->host), unique);
    return &nccl->transport;
}

// Ending a communicator is collective, so they go in the order in which they were made.
void nccl_leave(Transport *transport) {
    Nccl *nccl = (Nccl *)transport;
    for (int i = 0; i < nccl->communicator_count; i++)
        CALL_CUDA(nccl, cudaStreamSynchronize, nccl->communicators[i].stream);
    nccl->leaving = true;
    pthread_join(nccl->monitor, NULL);
    // The work is done, so an error, as from a peer that has already left, loses nothing.
    for (const Communicator *communicator = nccl->communicators;
         communicator < nccl->communicators + nccl->communicator_count; communicator++) {
        nccl->health->on_progress++;
        (ncclCommFinalize(communicator->comm) == ncclSuccess ? ncclCommDestroy
                                                             : ncclCommAbort)(communicator->comm);
        cudaStreamDestroy(communicator->stream);
    }
    for (const NcclLaunch *l = nccl->launches; l < nccl->launches + LAUNCH_RING; l++) {
        cudaEventDestroy(l->ready);
        cudaEventDestroy(l->done);
    }
    cudaFreeHost(nccl->staging);
}

void nccl_free(Transport *transport) {
    Nccl *nccl = (Nccl *)transport;
    pthread_mutex_destroy(&nccl->lock);
    free(nccl->messages);
    free(nccl->pieces);
    free(nccl);
}
