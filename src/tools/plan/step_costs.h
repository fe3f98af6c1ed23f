// What one rank does in a step, from a dry pass.
//
// A rank's micro-batches are alike, but that the first overwrites the gradients and the last sends
// them. So only the first, second and last are run, in the buffers of the whole timetable.
#pragma once

#include "engine/step/engine.h"
#include "tools/plan/work.h"

typedef struct {
    int32_t micro;
    int16_t chunk;
    bool backward;
} Turn;

typedef struct {
    int64_t micro_batches;
    int chunks;        // of this stage
    Work (*passes)[2]; // for each, forward and backward, summed over the micro-batches
    Work update;       // and all else outside the passes
    Turn *turns;       // in the timetable's order
    int64_t turn_count;
} StepCosts;

// Sets the `plan` of an engine from engine_open_dry(), as engine_rehearse() does, but sooner.
void rehearse_briefly(Engine *engine);

// Blocks of `domain` consecutive ranks have the scale-up links.
StepCosts step_costs_record(Engine *engine, DsaPhase stage, int domain);
void step_costs_free(StepCosts *step_costs);

// Tokens are those of expert, tensor and context ranks.
typedef enum {
    PAYLOAD_TOKENS,
    PAYLOAD_PIPELINE,
    PAYLOAD_WEIGHTS,
    PAYLOAD_GRADIENTS,
    PAYLOAD_CONTROL,
    PAYLOAD_COUNT
} MessageKind;

const char *payload_name(MessageKind payload);

// Of a whole step.
Traffic step_costs_traffic(const StepCosts *step_costs, MessageKind payload);

// An upper estimate, from NCCL 2.28's source and default settings. Blocks of `domain` consecutive
// ranks share NVLink.
int64_t nccl_buffer_bytes(const Layout *layout, int domain);
