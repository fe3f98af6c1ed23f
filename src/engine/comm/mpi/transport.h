// Joining the job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "engine/comm/transport.h"

// How ranks are started on one host.
typedef struct {
    const char *const *words;          // mpirun and its options, ending with NULL
    const char *preload, *preload_end; // the bytes of a shared library for mpirun, or NULL
} Mpirun;

// NULL in a build without MPI.
const Mpirun *mpi_launcher(void);

// NULL on failure, as in a build without MPI.
Transport *mpi_join(Error *error);

// Collective. The watch may go on through this, so the transport is freed apart.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
