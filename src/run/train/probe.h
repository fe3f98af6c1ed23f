// `moxie probe`: runs one global batch forward and backward with no update, and writes the logits,
// losses and unclipped gradients to a safetensors file.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"

// Collective. The batch file's shape overrides the recipe's. Any file at `out_path` is replaced.
bool probe_run(Recipe *recipe, Job *job, const char *batch_path, const char *out_path, double *loss,
               const Notes *notes, Error *error);

// Returns whether `moxie probe` wrote this file. It checks the file's metadata and not its tensor
// names, because a reference file that another framework wrote for comparison has the same names.
bool is_probe_file(const char *path);
