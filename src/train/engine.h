// A model and its optimizer on a device. An engine starts dry: it runs one step without computing,
// which gives its exact memory. engine_allocate() then builds it again in just that much.
#pragma once

#include "checkpoint/pretrained.h"
#include "data/source.h"
#include "model/model.h"
#include "train/optimizer.h"

// It must not move once planned.
typedef struct {
    const Recipe *recipe;
    bool trains; // else it has no optimizer
    Device device;
    Model model;
    Optimizer optimizer;
    Batch batch;
    ArenaPeak plan;
} Engine;

bool backend_choose(Backend *backend, const TrainSettings *settings, Error *error);

void engine_plan(Engine *engine, const Recipe *recipe, Backend backend, bool trains);
bool engine_allocate(Engine *engine, Error *error);
void engine_close(Engine *engine);

// Sets every weight: from `pretrained`, or at random if that is NULL.
bool engine_start_weights(Engine *engine, Pretrained *pretrained, Error *error);

typedef struct {
    SequenceSource source;
    int64_t first, count; // which of its sequences
    int64_t step;         // sets the stage, and keys the random draws
    bool learns, measures;
    LogitSink sink;
} GlobalBatch;

// Runs the batch as micro-batches, leaving its gradients in the parameters.
Losses engine_run(Engine *engine, const GlobalBatch *batch);

typedef struct {
    Losses losses;
    double grad_norm;
    bool skipped; // because one of those was not finite
} StepResult;

// Runs the batch, updates the weights and balances the routers.
StepResult engine_step(Engine *engine, GlobalBatch batch, double rate);

// Says what made the last step non-finite. The caller frees the result.
char *engine_explain_skip(Engine *engine, const Losses *losses);
