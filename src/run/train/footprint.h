// The memory that a rank takes beside its arena.
#pragma once

#include "config/recipe.h"
#include "engine/comm/job.h"
#include "engine/step/engine.h"

// For code, stacks, the batch, MPI, and a checkpoint's buffers and listing. It is an estimate.
int64_t runtime_allowance(const Engine *engine);

// What a GPU still gives up after a run has checked its free memory: to kernels that load at first
// use, to cuBLASLt, and to NCCL. It is an assumption. The buffers of NCCL's connections are no part
// of it, since groups_connect() has taken them before the check.
int64_t gpu_allowance(int ranks);

// Whether the recipe would save from a copy of the state, if there were room.
bool may_stage_saves(const Recipe *recipe);

// Of that copy, and the room that must be free for it.
int64_t staging_bytes(const Engine *engine);
int64_t staging_claim(const Recipe *recipe, int64_t bytes);

// What this host would have left if its ranks each took their `bytes`, and any arena that lies in
// its memory. It may be below 0.
int64_t memory_left(const Engine *engine, Job *job, int64_t bytes);

// Collective. Refuses a planned engine that does not fit in memory, and suggests what to change.
bool check_engine_fits(const Engine *engine, Job *job, Error *error);
