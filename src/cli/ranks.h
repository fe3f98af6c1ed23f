// Runs a command as one rank of a job.
#pragma once

#include "cli/command.h"

// Joins the job that a launcher or the environment names, or else runs as a single rank. It sets
// `call->job`, silences the console of every rank except rank 0, and returns the exit status.
int run_as_rank(Invocation *call, bool parsed, Error *error);
