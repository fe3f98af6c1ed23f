// A job to launch: a recipe that has been planned, fits in memory and is divided among nodes. A
// Launcher starts it on one kind of target.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "tools/plan/plan.h"

// A Launch points into itself, so it must not be moved once it is open.
typedef struct {
    Draft draft; // what the user asked for, with the hardware and the device filled in
    Hardware hardware;
    Plan plan;
    Recipe *recipe; // the plan's recipe, with its device, batch size and NVLink domain resolved
    char *name; // the user's name for the job (unchecked), or a default that any scheduler accepts
    char *program; // the moxie program, as a path or name on the nodes
    int nodes, node_ranks;
    int node_gpus; // the GPUs that each node has, used or not; 0 on CPUs

    // The caller sets these two fields.
    const Mpirun *mpirun; // see mpi_launcher()
    bool is_dry_run;      // the manifest or script is only written, and not submitted
} Launch;

// Plans the job. It refuses one that does not fit in memory, and suggests settings that would fit.
// Free the launch whether or not this succeeds.
bool launch_open(Launch *launch, const Draft *draft, const Notes *notes, Error *error);
void launch_free(Launch *launch);

// Returns whether `path` is `folder` or is inside it. It compares only the text of the paths.
bool path_is_within(const char *path, const char *folder);

// Returns whether the job needs checkpoints. A job on real data does, unless it opts out by setting
// checkpoint.every=0 in the same place as data.path (such as the recipe) or one that overrides it.
bool job_must_save(const Recipe *recipe);

// If the recipe sets `key` and `is_met` is false, prints "KEY has no effect without CONDITION".
void note_unless_met(const Launch *launch, const char *key, bool is_met, const char *condition,
                     const Notes *notes);

typedef struct {
    // Returns the manifest or script, which the caller frees, or NULL. It writes no file, but it
    // may fill in more of the recipe, such as `out`.
    char *(*write)(Launch *launch, const Notes *notes, Error *error);

    // Starts the job that `text` describes. Returns a message for the user, which the caller frees,
    // or NULL. The local launcher calls exec, and returns only on failure.
    char *(*submit)(const Launch *launch, const char *text, const Notes *notes, Error *error);
} Launcher;

extern const Launcher LOCAL_LAUNCHER, SLURM_LAUNCHER, GKE_LAUNCHER;
