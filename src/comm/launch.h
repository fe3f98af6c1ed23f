// Joining the job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "comm/transport.h"

// How many ranks the launcher says that it started; 1 if there is none.
int launched_ranks(void);

// NULL on failure, as in a build without MPI.
Transport *mpi_join(Error *error);

// Collective. The watch may go on through this, so the transport is freed apart.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
