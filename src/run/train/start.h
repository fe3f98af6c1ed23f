// From a recipe to an engine with weights, as `train` and `probe` both begin. All of these are
// collective, and fail on every rank if they do on one.
#pragma once

#include "engine/comm/job.h"
#include "engine/step/engine.h"
#include "run/hf/import.h"

// The weights that an engine starts from. All zeros means random weights. It must not be moved.
typedef struct {
    WeightSource source;
    Import import;
} InitialWeights;

void initial_weights_close(InitialWeights *initial);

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

// Allocates the planned engine for resuming. If the checkpoints hold only LoRA adapters, this loads
// the frozen weights from the run's base folder.
bool job_prepare_to_resume(Engine *engine, Job *job, Error *error);

// Does that, and gives it model.weights or random ones.
bool job_start_engine(Engine *engine, Job *job, const Notes *notes, Error *error);

// The same from the source `name`, or at random if that is NULL. It leaves `origin` open: close it
// whether or not this succeeds.
bool job_start_engine_from(Engine *engine, Job *job, const char *name, InitialWeights *initial,
                           const Notes *notes, Error *error);
