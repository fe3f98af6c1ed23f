// From a recipe to an engine with weights, as `train` and `probe` both begin. All of these are
// collective, and fail on every rank if they do on one.
#pragma once

#include "engine/comm/job.h"
#include "run/train/weights.h"

// Checks that all ranks have the same recipe, and that it divides over them. Then resolves the
// batch sizes, chooses the back end and makes the dry pass.
bool job_plan_engine(Engine *engine, Recipe *recipe, Job *job, bool trains, const Notes *notes,
                     Error *error);

// The same in two parts, between which the length of the sequences, that of the run and the losses
// may still be settled.
bool job_prepare(Backend *backend, Recipe *recipe, Job *job, bool trains, const Notes *notes,
                 Error *error);
bool job_plan_prepared(Engine *engine, Backend backend, Recipe *recipe, Job *job, bool trains,
                       const Notes *notes, Error *error);

// Whether the ranks have the same `fingerprint` of their input, which is called `what`.
bool check_same_input(Job *job, const char *what, uint64_t fingerprint, Error *error);

// What this host would have left if its ranks each took their `bytes`, and any arena that lies in
// its memory. It may be below 0.
int64_t memory_left(const Engine *engine, Job *job, int64_t bytes);

// Allocates the planned engine, if it fits.
bool job_allocate_engine(Engine *engine, Job *job, Error *error);

// Does that, and gives it model.weights or random ones.
bool job_start_engine(Engine *engine, Job *job, const Notes *notes, Error *error);

// The same from the source `name`, or at random if that is NULL. It leaves `origin` open: close it
// whether or not this succeeds.
bool job_start_engine_from(Engine *engine, Job *job, const char *name, Origin *origin,
                           const Notes *notes, Error *error);
