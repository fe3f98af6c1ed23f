// In place of this folder's other files, where there is no MPI.
#include <stddef.h>

#include "comm/launch.h"

Transport *mpi_join(const Alarm *alarm, Error *error) {
    error_set(error, ERROR_INPUT,
              "%d ranks were started, but this Moxie was built without MPI; install Open MPI "
              "(libopenmpi-dev) and run make again",
              launched_ranks());
    return NULL;
}

void mpi_leave(Transport *transport) {
}
