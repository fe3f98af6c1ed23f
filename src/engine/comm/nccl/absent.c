// Stubs for a build without CUDA. The linker uses them only if the program does not also link the
// real NCCL transport. In such a build cuda_select() fails, and that provides the error message.
#include "engine/backend/cuda/cuda.h"
#include "engine/comm/nccl/transport.h"

bool nccl_attach(Job *job, Error *error) {
    return comm_all_ok(&job->comm, cuda_select(0, error), error);
}

bool nccl_rendezvous(const Rendezvous *rendezvous, NcclUniqueId *id, const Notes *notes,
                     Error *error) {
    return cuda_select(0, error);
}

Transport *nccl_join(int rank, int size, const NcclUniqueId *id, FaultHandler handler) {
    return NULL;
}

void nccl_leave(Transport *transport) {
}

void nccl_free(Transport *transport) {
}
