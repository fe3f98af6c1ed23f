// Replaces transport.c in a build without MPI.
#include <stddef.h>

#include "engine/comm/bootstrap/launcher_env.h"
#include "engine/comm/mpi/transport.h"

const Mpirun *mpi_launcher(void) {
    return NULL;
}

Transport *mpi_join(Error *error) {
    error_set(error, ERROR_INPUT,
              "%d ranks were started, but this Moxie was built without MPI; install Open MPI "
              "(libopenmpi-dev) and run make again",
              launched_ranks());
    return NULL;
}

void mpi_leave(Transport *transport) {
}

void mpi_free(Transport *transport) {
}
