// The commands that a launch runs in its turn.
#pragma once

#include "engine/comm/mpi/transport.h"
#include "run/recipe/draft.h"

// Of the launch.*, slurm.* and gke.* keys on the command line of "train" or "node".
void note_unused_keys(const Recipe *recipe, const char *command, const Notes *notes);

// PROGRAM COMMAND [RECIPE] [key=value ...], without those keys.
StringList command_for(const char *program, const char *command, const Draft *draft);

// The words that start so many ranks on this machine's CPUs, up to their own command.
bool mpirun_command(StringList *words, const Mpirun *mpirun, int ranks, Error *error);

// The text of a shell script in launch/assets, for a job's script.
const char *script_part(const char *name);
