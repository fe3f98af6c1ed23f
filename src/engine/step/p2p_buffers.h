// The buffers in which activations and their gradients pass between pipeline stages.
#pragma once

#include "engine/model/micro_batch.h"
#include "engine/parallel/pipeline_schedule.h"

typedef struct {
    const Model *model;
    const Errand *errand;
    Tensor memory;   // U8, a row for each
    Exchange *posts; // the caller's: each one's send or receive
} Parcels;

// They are saved memory, which the caller releases.
Parcels parcels_take(const Model *model, const Errand *errand, Exchange *posts, int count);

// Starts the receive of an ACTION_RECEIVE.
void parcels_expect(const Parcels *parcels, const Action *action);

// Waits for the action's input. Going back, that is the first part alone.
Flow parcels_open(const Parcels *parcels, const Action *action);

// Copies the action's output, and starts to send it.
void parcels_send(const Parcels *parcels, const Action *action, const Flow *flow);

void parcels_finish(const Parcels *parcels);
