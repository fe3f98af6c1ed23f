// One global batch forward and backward, with no update: logits, losses and raw gradients to a
// file.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"

// Collective. The batch's shape replaces the recipe's. It replaces any file at `out_path`.
bool probe_run(Recipe *recipe, Job *job, const char *batch_path, const char *out_path, double *loss,
               const Notes *notes, Error *error);

// Decides by the metadata, since a reference file from another framework has the same tensors.
bool is_probe_file(const char *path);
