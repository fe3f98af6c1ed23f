// Joining the job that mpirun or srun started.
#pragma once

#include "base/error.h"
#include "comm/transport.h"

enum { START_UP_SECONDS = 600 }; // the timeout until the ranks have planned their run

// How many ranks the launcher says that it started; 1 if there is none.
int launched_ranks(void);

// This rank's place among those on its host, if the launcher says.
int launched_local_rank(int otherwise);

// Whether that NAME=VALUE is one by which another launcher would speak to a rank.
bool is_launchers_variable(const char *entry);

// mpirun and its options for ranks on one host, ending with NULL; or NULL in a build without MPI.
const char *const *mpi_launcher(void);

// NULL on failure, as in a build without MPI.
Transport *mpi_join(Error *error);

// Collective. The watch may go on through this, so the transport is freed apart.
void mpi_leave(Transport *transport);
void mpi_free(Transport *transport);
