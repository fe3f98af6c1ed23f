// Reads the environment variables that mpirun, srun and similar launchers set for a rank.
#pragma once

#include <stdbool.h>

// The timeout while a job starts up. Once the run has been planned, parallel.timeout replaces it.
enum { START_UP_SECONDS = 600 };

// The world size that the launcher reports, or 1 if there is no launcher.
int launched_ranks(void);

// The local rank that the launcher reports, or `otherwise` if it reports none.
int launched_local_rank(int otherwise);

// Whether NAME=VALUE is a variable that a launcher sets, such as a rank or the world size.
bool is_launcher_variable(const char *entry);

// Whether mpirun or srun says that all the ranks are on this host.
bool launched_on_one_host(void);

// Sets defaults for CUDA's, NCCL's and Open MPI's variables. Call it before those libraries start.
void set_transport_defaults(bool on_one_host);
