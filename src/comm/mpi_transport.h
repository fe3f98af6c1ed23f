// Joining the job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "comm/transport.h"

// mpirun and its options for ranks on one host, ending with NULL; or NULL in a build without MPI.
const char *const *mpi_launcher(void);

// NULL on failure, as in a build without MPI.
Transport *mpi_join(Error *error);

// Collective. The watch may go on through this, so the transport is freed apart.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
