// A pipeline schedule, as one stage's table of actions: 1F1B, interleaved if it has several chunks.
//
// The table comes from playing all stages through in ticks. A receive is posted in the tick in
// which its message is made, and every wait is for something of an earlier tick, so none can last
// for ever. Within a tick, messages go by their senders' stages: that is the one order which
// engine/comm/transport.h asks for.
#pragma once

#include "base/util.h"

typedef enum { ACTION_FORWARD, ACTION_BACKWARD, ACTION_RECEIVE } ActionKind;

enum { NO_P2P_BUFFER = -1 };

// A parcel is a buffer for what passes between two chunks.
typedef struct {
    ActionKind kind;
    ActionKind serves; // for a receive, the kind of the action that it is for; else its own
    int chunk;         // of the whole model
    int64_t micro;
    int in, out;         // parcels
    int slot;            // numbers the micro-batches that are between forward and backward
    int64_t slot_offset; // where, of `slots_bytes`, such a one's activations lie
} Action;

typedef struct {
    Action *actions;
    int64_t count, micro_batches;
    bool backward;
    int p2p_buffers, slots;
    int64_t slots_bytes;
} PipelineSchedule;

typedef struct {
    int stages, stage, chunks;
    int64_t micro_batches;
    bool backward;
    const int64_t *chunk_bytes; // optional: what each chunk keeps for its backward pass
} PipelineScheduleSpec;

PipelineSchedule pipeline_schedule_create(const PipelineScheduleSpec *spec);
void pipeline_schedule_free(PipelineSchedule *schedule);
