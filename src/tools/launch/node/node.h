// Starts one node's ranks with RANK, WORLD_SIZE and the related environment variables. See
// docs/reference/nodes.md.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "run/recipe/draft.h"

typedef struct {
    const Recipe *recipe;
    StringList train; // the command that each rank runs
    int ranks;        // on each node
    int nodes, index;
    const char *leader; // the host name or address of node 0; not needed for a single node
    const char *log_folder, *log_name; // no log if the folder is NULL; the name may be NULL
    const char *termination_log;       // see SupervisorConfig
    const Mpirun *mpirun;              // see mpi_launcher()
} NodeConfig;

// Runs the ranks until they exit, passes their output to `output`, and sets `*status` to their exit
// status. It fails only before it has started anything. The caller must have applied the recipe's
// `env`, and must have only one thread.
bool node_run(const NodeConfig *node, const Notes *output, int *status, Error *error);
