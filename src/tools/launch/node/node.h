// Starts one node's ranks with RANK, WORLD_SIZE and the related environment variables. See
// docs/reference/nodes.md.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "run/recipe/draft.h"

typedef struct {
    const Recipe *recipe;
    StringList train;   // the command that each rank runs
    int ranks;          // the number of ranks on each node
    int nodes, index;   // the number of nodes in the job, and this node's index from 0
    const char *leader; // the host name or address of node 0; not needed for a single node
    const char *log_folder, *log_name; // a NULL folder means no log; a NULL name means node-INDEX
    const char *termination_log;       // see SupervisorConfig
    const Mpirun *mpirun;              // the result of mpi_launcher(); NULL in a build without MPI
} NodeConfig;

// Runs the ranks until they exit, passes their output to `output`, and sets `*status` to their
// combined exit status. It returns false only for an error that occurs before any rank has started.
// The caller must already have set the variables of the recipe's `env` in its own environment, and
// must have only one thread.
bool node_run(const NodeConfig *node, const Notes *output, int *status, Error *error);
