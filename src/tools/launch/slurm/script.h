// The batch script: this job's settings and recipe, and then the parts in assets/slurm_*.sh.
#pragma once

#include "tools/launch/launch.h"

// As Launcher.write.
char *slurm_script(Launch *launch, const Notes *notes, Error *error);

// Where the job keeps its logs and its own files. The caller frees it.
char *slurm_log_folder(const Recipe *recipe);
