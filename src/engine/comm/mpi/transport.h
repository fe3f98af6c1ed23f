// The MPI transport, for a job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "engine/comm/transport.h"

// The command that starts ranks on one host.
typedef struct {
    const char *const *words;          // mpirun and its options, ending with NULL
    const char *preload, *preload_end; // bytes of a library to preload into mpirun, or NULL
} Mpirun;

// Returns the mpirun command of the MPI that Moxie was built with, or NULL in a build without MPI.
const Mpirun *mpi_launcher(void);

// Initializes MPI and returns the transport. Returns NULL on failure, and always in a build without
// MPI.
Transport *mpi_join(Error *error);

// mpi_leave() finalizes MPI, and all ranks must call it. It does not free the transport, because
// the watchdog thread may still be reading it. Call mpi_free() after the watchdog has stopped.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
