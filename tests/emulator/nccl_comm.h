// Shared by the files of the mock NCCL.
#pragma once

#include <nccl.h>
#include <stdatomic.h>
#include <stdbool.h>

enum { MAX_PEERS = 16 };

struct ncclComm {
    int rank, size, gpu;
    int sockets[MAX_PEERS];
    bool connected[MAX_PEERS][2];
    int unfinished; // launches that nothing has waited for yet
    bool finalized;
    ncclResult_t state;
    atomic_bool in_use;
};

// Sets the text of ncclGetLastError(), and returns the status.
ncclResult_t nccl_refuse(ncclResult_t status, const char *reason);

void comm_enter(ncclComm_t comm);
void comm_exit(ncclComm_t comm);
