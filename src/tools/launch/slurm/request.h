// Builds a job's resource request: the options on its #SBATCH lines.
#pragma once

#include "tools/launch/launch.h"

// Appends the job's sbatch options to `options`, each as --NAME or --NAME=VALUE, unquoted.
bool request_options(StringList *options, const Launch *launch, const Notes *notes, Error *error);

// Returns the #SBATCH line for an option, without a newline. The caller frees it.
char *request_line(const char *option);

// Returns the value of the last option with this name in slurm.options. The result is "" if the
// option has no value, and NULL if it is absent.
const char *slurm_user_option(const Recipe *recipe, const char *name);

// Returns whether the job takes whole nodes.
bool request_is_exclusive(const Launch *launch);

// Puts `escape` before each character that is in `special`. The caller frees the result.
char *request_escape(const char *text, const char *special, char escape);
