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
} PassId;

typedef struct {
    int64_t micro_batches;
    int chunks;              // of this stage
    WorkCounts (*passes)[2]; // for each, forward and backward, summed over the micro-batches
    WorkCounts update;       // and all else outside the passes
    PassId *order;           // in the timetable's order
    int64_t order_count;
} StepCosts;

// Sets the `plan` of an engine from engine_open_dry(), as engine_measure_memory() does, but sooner.
void measure_memory_quickly(Engine *engine);

// Blocks of `domain` consecutive ranks have the scale-up links.
StepCosts step_costs_record(Engine *engine, DsaPhase phase, int domain);
void step_costs_free(StepCosts *costs);

// Tokens are those of expert, tensor and context ranks.
typedef enum {
    MESSAGE_TOKENS,
    MESSAGE_PIPELINE,
    MESSAGE_WEIGHTS,
    MESSAGE_GRADIENTS,
    MESSAGE_CONTROL,
    PAYLOAD_COUNT
} MessageKind;

const char *payload_name(MessageKind kind);

// Of a whole step.
Traffic step_costs_traffic(const StepCosts *costs, MessageKind kind);

// An upper estimate, from NCCL 2.28's source and default settings. Blocks of `domain` consecutive
// ranks share NVLink.
int64_t nccl_buffer_bytes(const Layout *layout, int domain);
