// The MPI transport, for a job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "engine/comm/transport.h"

// The command that starts ranks on one host.
typedef struct {
    const char *const *words;          // mpirun and its options, ending with NULL
    const char *preload, *preload_end; // bytes of a library to preload into mpirun, or NULL
} Mpirun;

// Returns NULL in a build without MPI.
const Mpirun *mpi_launcher(void);

// Returns NULL on failure, and always in a build without MPI.
Transport *mpi_join(Error *error);

// Collective. The watchdog may still be running during mpi_leave(), so freeing is a separate call.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
