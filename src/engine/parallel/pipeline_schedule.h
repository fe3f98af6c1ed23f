// The pipeline-parallel schedule, as one stage's list of actions: 1F1B, or interleaved 1F1B if a
// stage has several model chunks.
//
// The list comes from simulating all stages in lockstep, in time steps called ticks. In a tick,
// each stage runs at most one forward or backward pass. A receive is posted in the tick that
// produces its message, and a stage waits only for messages from earlier ticks, so the schedule
// cannot deadlock. Within a tick, messages are ordered by their sender's stage, which gives the
// global order that engine/comm/transport.h requires.
#pragma once

#include "base/util.h"

typedef enum { ACTION_FORWARD, ACTION_BACKWARD, ACTION_RECEIVE } ActionKind;

enum { NO_P2P_BUFFER = -1 };

// One forward pass, backward pass or receive, of one micro-batch in one chunk.
typedef struct {
    ActionKind kind;
    ActionKind pass_kind; // for a receive, the kind of pass that uses the data; otherwise `kind`
    int chunk;            // counted over all stages
    int64_t micro;
    int in, out; // the p2p buffers of the input and the output
    // The index of the memory range (the slot) that holds this micro-batch's activations from its
    // forward pass to its backward pass.
    int slot;
    int64_t slot_offset; // the slot's byte offset in the memory that holds all slots
} Action;

typedef struct {
    Action *actions;
    int64_t count, micro_batches;
    bool backward; // false for a forward-only schedule
    int p2p_buffers, slots;
    int64_t slots_bytes;
} PipelineSchedule;

typedef struct {
    int stages, stage, chunks;
    int64_t micro_batches;
    bool backward;
    const int64_t *chunk_bytes; // optional: each chunk's saved activations per micro-batch
} PipelineScheduleSpec;

PipelineSchedule pipeline_schedule_create(const PipelineScheduleSpec *spec);
void pipeline_schedule_free(PipelineSchedule *schedule);
