// A recipe that has been planned, fits, and is divided over nodes; and the places it can go.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "tools/plan/plan.h"

// It must not move once opened.
typedef struct {
    Draft draft; // as asked for, with the hardware and the device settled
    Hardware hardware;
    Plan plan;
    Recipe *recipe; // the plan's, with its device, its batch and its NVLink domain settled
    char *name;     // the user's, unchecked; or else one that any scheduler takes
    char *program;  // as the nodes find it
    int nodes, node_ranks;
    int node_gpus; // that such a node has; 0 on CPUs

    // The caller sets these two.
    const Mpirun *mpirun; // see mpi_launcher()
    bool is_dry_run;      // the manifest or script is kept for later, and is not submitted
} Launch;

// Refuses what does not fit, and says what would. Free the launch whether or not this succeeds.
bool launch_open(Launch *launch, const Draft *draft, const Notes *notes, Error *error);
void launch_free(Launch *launch);

// Whether the path is that folder or is below it, by their text alone.
bool path_is_within(const char *path, const char *folder);

// Whether the job trains on real data, and checkpoint.every=0 was not given with or over that data.
bool job_must_save(const Recipe *recipe);

typedef struct {
    // The manifest or script, or NULL; the caller frees it. It touches no file, but may settle more
    // of the recipe, such as `out`.
    char *(*write)(Launch *launch, const Notes *notes, Error *error);

    // Starts the job that `text` describes. Returns what to tell the user, which the caller frees,
    // or NULL. A job on this machine takes the place of this process.
    char *(*submit)(const Launch *launch, const char *text, const Notes *notes, Error *error);
} Launcher;

extern const Launcher LOCAL_LAUNCHER, SLURM_LAUNCHER, GKE_LAUNCHER;
