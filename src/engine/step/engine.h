// A rank's part of a model and its optimizer, on a device. An engine starts dry: it runs a step
// without computing or sending, which gives its exact memory and traffic. engine_allocate() then
// builds it again in just that much.
#pragma once

#include "engine/optim/optimizer.h"
#include "engine/step/pipeline.h"

// It must not move once planned.
typedef struct {
    const EngineSettings *settings;
    bool trains; // else it has no optimizer
    Layout layout;
    Comm comm; // counts only what steps send
    Device device;
    Model model;
    DataParallel replicas;
    Pipeline pipeline;
    Optimizer optimizer;
    Batch batch;
    ArenaPeak plan;
    int64_t planned_bytes_sent[PHASE_COUNT]; // by a step, if its routing is even
} Engine;

// It needs no other rank, so one process can plan for any.
void engine_plan(Engine *engine, const EngineSettings *settings, const Layout *layout,
                 Backend backend, bool trains);

// The two halves of that. The second runs every kind of pass that the run will, and sets `plan`.
void engine_open_dry(Engine *engine, const EngineSettings *settings, const Layout *layout,
                     Backend backend, bool trains);
void engine_measure_memory(Engine *engine);

// Scratch memory for the most rows of any parameter that move at one time.
Tensor engine_take_staging_buffer(Engine *engine);

// A usual step of that stage, on a dry engine that trains.
void engine_dry_step(Engine *engine, DsaPhase phase);

// A rank that is alone needs no transport.
bool engine_allocate(Engine *engine, Transport *transport, Error *error);
void engine_close(Engine *engine);

// Collective. Runs the batch as micro-batches, leaving each rank the gradients of its own rows.
Losses engine_run(Engine *engine, const GlobalBatch *batch);

typedef struct {
    Losses losses;
    double grad_norm;
    bool skipped; // because one of those was not finite
    int64_t bytes_sent;
} StepResult;

// Collective. Runs the batch, updates the weights and balances the routers.
StepResult engine_step(Engine *engine, GlobalBatch batch, double rate);
