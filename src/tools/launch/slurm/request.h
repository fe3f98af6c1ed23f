// What a job asks of Slurm: the options of its #SBATCH lines.
#pragma once

#include "tools/launch/launch.h"

// Appends each as --NAME or --NAME=VALUE, unquoted.
bool request_options(StringList *options, const Launch *launch, const Notes *notes, Error *error);

// The line, without its end. The caller frees it.
char *request_line(const char *option);

// What follows the = of the last such option in slurm.options, "" if it has none, or else NULL.
const char *request_given(const Recipe *recipe, const char *name);

// Whether the job takes whole nodes.
bool request_is_exclusive(const Launch *launch);

// Puts `escape` before each character that is in `special`. The caller frees the result.
char *request_escape(const char *text, const char *special, char escape);
