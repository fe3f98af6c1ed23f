// The transport on NCCL, for ranks with a GPU each. Its waits are queued on the compute stream, and
// do not hold up the host. Whatever goes wrong once it is made ends the job, through the watch.
#pragma once

#include "engine/comm/bootstrap/rendezvous.h"
#include "engine/comm/bootstrap/watchdog.h"
#include "engine/comm/mpi/transport.h"

// Collective. Picks this rank's GPU, and has NCCL carry the device's channels of an MPI job.
bool nccl_attach(Job *job, Error *error);

// Without MPI, once the GPU is picked: the first gets the id, and the second makes a transport for
// all the channels. It sounds the alarm itself until there is a watch.
bool nccl_meet(const Rendezvous *rendezvous, JobId *id, const Notes *notes, Error *error);
Transport *nccl_join(int rank, int size, const JobId *id, Alarm handler);

// These take a transport's `gpus`, and are as mpi_leave() and mpi_free().
void nccl_leave(Transport *transport);
void nccl_free(Transport *transport);
