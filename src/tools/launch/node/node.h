// One node's share of a job: the ranks that it starts, and what they are told. See docs/nodes.md.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "run/recipe/draft.h"

typedef struct {
    const Recipe *recipe;
    StringList train; // the command of a rank
    int ranks;        // on each node
    int nodes, index;
    const char *leader;                // the first node's name or address; one node needs none
    const char *log_folder, *log_name; // NULL for no log, and for the default name
    const char *termination_log;       // see Supervision
    const Mpirun *mpirun;              // see mpi_launcher()
} NodeConfig;

// Fails only if it starts nothing. Otherwise `*status` is the ranks', and `output` has had their
// lines. The caller must have put the recipe's `env` into force, and have no other thread.
bool node_run(const NodeConfig *node, const Notes *output, int *status, Error *error);
