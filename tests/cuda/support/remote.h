// Lets an op's cases, which live in the host's memory, run on a GPU.
#pragma once

#include "engine/backend/ops/cases.h"

// The op under test gets copies of the trial's tensors in `gpu`'s memory, which then come back.
// Returns whether it had factors in MXFP8. Close the trial's device afterwards.
bool run_case_on_gpu(Trial *trial, const Case *c, Backend gpu);
