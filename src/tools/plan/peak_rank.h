// The ranks of a pipeline stage differ a little in memory, because rows are dealt whole.
#pragma once

#include "engine/step/engine.h"

// The rank of this engine's stage whose own rows take the most memory. It is for jobs that are too
// large to run every rank dry.
int likely_peak_rank(const Engine *engine);
