// The NCCL transport, for ranks with one GPU each. Waiting for an exchange makes the compute stream
// wait, and does not block the host. Any error after setup ends the job through the watchdog.
#pragma once

#include "engine/comm/bootstrap/rendezvous.h"
#include "engine/comm/bootstrap/watchdog.h"
#include "engine/comm/mpi/transport.h"

// Collective. Selects this rank's GPU, and moves the device channels of an MPI job onto NCCL.
bool nccl_attach(Job *job, Error *error);

// Without MPI, after the GPU is selected: nccl_rendezvous() shares NCCL's unique id, and
// nccl_join() creates a transport for all channels. Until the watchdog starts, that transport
// reports faults directly to the handler.
bool nccl_rendezvous(const Rendezvous *rendezvous, NcclUniqueId *id, const Notes *notes,
                     Error *error);
Transport *nccl_join(int rank, int size, const NcclUniqueId *id, FaultHandler handler);

// These act like mpi_leave() and mpi_free(), but their argument is Transport.gpus.
void nccl_leave(Transport *transport);
void nccl_free(Transport *transport);
