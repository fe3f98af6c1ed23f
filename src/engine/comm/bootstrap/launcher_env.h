// What mpirun, srun and their like tell a rank.
#pragma once

#include <stdbool.h>

enum { START_UP_SECONDS = 600 }; // the timeout until the ranks have planned their run

// How many ranks the launcher says that it started; 1 if there is none.
int launched_ranks(void);

// This rank's place among those on its host, if the launcher says.
int launched_local_rank(int otherwise);

// Whether that NAME=VALUE is one by which another launcher would speak to a rank.
bool is_launchers_variable(const char *entry);

// Whether mpirun or srun says that all the ranks are on this host.
bool launched_on_one_host(void);

// Sets variables of CUDA, NCCL and Open MPI, unless the user has. Call it before they start.
void set_transport_defaults(bool on_one_host);
