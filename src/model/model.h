// The whole model: embedding, layers, final norm and loss.
#pragma once

#include "config/recipe.h"
#include "model/batch.h"
#include "model/layer.h"
#include "model/loss.h"

// What the backward pass needs of one layer.
typedef struct {
    Tensor input, selection;
    ArenaMark before, inside; // before its output and selection, and after them
    LayerSaved saved;
} LayerRecord;

typedef struct {
    const Recipe *recipe;
    Device *device;
    ParamTable params;
    Param *embedding, *head;
    Layer *layers;
    LayerRecord *records; // of the micro-batch in flight
    Norm final_norm;
    Tensor rope_frequencies;
    Tensor loss_sum; // F64 [1, 1]
} Model;

// Allocates the parameters, but gives them no values. The model must not move afterwards.
void model_create(Model *model, Device *device, const Recipe *recipe);
void model_free(Model *model);

// Forgets the gradients, losses and expert loads of earlier micro-batches.
void model_start_step(Model *model);

typedef struct {
    const Batch *batch;
    bool backward;
    float loss_scale; // 1 / the targets in the global batch, so that no split of it matters
    uint64_t random_key;
    int64_t first_sequence; // within the global batch
    LogitSink sink;
} MicroBatch;

void model_run(Model *model, const MicroBatch *micro);

// Over the micro-batches since model_start_step().
double model_loss_sum(Model *model);

// Moves each router's bias towards an even load. Once per optimizer step.
void model_balance_routers(Model *model);
