// Builds the command lines and script fragments that a launched job runs.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "run/recipe/draft.h"

// Prints a note for each launch.*, slurm.* or gke.* key on the command line that has no effect on
// `command`, which is "train" or "node".
void note_unused_keys(const Recipe *recipe, const char *command, const Notes *notes);

// Returns the command line PROGRAM COMMAND [RECIPE] [key=value ...], with the recipe name and
// overrides from `draft`. It omits the launch.*, slurm.* and gke.* keys that `command` ignores.
StringList command_for(const char *program, const char *command, const Draft *draft);

// Appends the mpirun command that starts `ranks` CPU ranks on this machine. The caller appends the
// command that each rank runs.
bool mpirun_command(StringList *words, const Mpirun *mpirun, int ranks, Error *error);

// Returns the text of a shell script in assets/, to be included in a job's script.
const char *script_part(const char *name);
