// The buffers in which activations and their gradients pass between pipeline stages.
#pragma once

#include "engine/model/micro_batch.h"
#include "engine/parallel/pipeline_schedule.h"

typedef struct {
    const Model *model;
    const StepContext *step_context;
    Tensor memory;   // U8, a row for each
    Exchange *posts; // the caller's: each one's send or receive
} P2pBuffers;

// They are saved memory, which the caller releases.
P2pBuffers p2p_buffers_take(const Model *model, const StepContext *step_context, Exchange *posts,
                            int count);

// Starts the receive of an ACTION_RECEIVE.
void p2p_buffers_receive(const P2pBuffers *p2p_buffers, const Action *action);

// Waits for the action's input. Going back, that is the first part alone.
StageTensors p2p_buffers_open(const P2pBuffers *p2p_buffers, const Action *action);

// Copies the action's output, and starts to send it.
void p2p_buffers_send(const P2pBuffers *p2p_buffers, const Action *action,
                      const StageTensors *flow);

void p2p_buffers_finish(const P2pBuffers *p2p_buffers);
