// Runs the ops' test cases, whose tensors are in host memory, on a GPU.
#pragma once

#include "engine/backend/ops/cases.h"

// Copies the case's tensors to `gpu`, runs the op there, and copies them back. Returns whether the
// op had MXFP8 operands. The caller must close the device afterwards.
bool run_case_on_gpu(CaseRun *trial, const Case *c, Backend gpu);
