// Runs a stage's timetable. One stage alone has a timetable too: each micro-batch there and back.
#pragma once

#include "engine/parallel/data_parallel.h"
#include "engine/parallel/pipeline_schedule.h"
#include "engine/step/global_batch.h"

// Lets a dry pass leave out micro-batches that are like others. It is asked before each action, and
// once more with NULL after the last.
typedef struct {
    bool (*accepts)(void *context, const PipelineSchedule *schedule, const Action *action);
    void *context;
} ActionFilter;

typedef struct {
    Model *model;
    DataParallel *data_parallel;
    Batch *buffer;                   // the host memory that each micro-batch is read into
    int64_t chunk_bytes[MAX_CHUNKS]; // what this stage's keep for a micro-batch's backward pass
    PipelineSchedule schedules[2]; // for the recipe's global batch: forward only (for an indexer's
                                   // warm-up), and both ways
    MicroBatch *in_flight;
    LayerRecord *records;
    Exchange *exchanges; // one for each parcel
    int exchange_count;
    ActionFilter filter; // optional
} Pipeline;

// The model must be dry, since this measures its chunks. The pipeline then serves a real model at
// the same address too.
void pipeline_create(Pipeline *pipeline, Model *model, DataParallel *data_parallel, Batch *buffer);
void pipeline_free(Pipeline *pipeline);

void pipeline_run(Pipeline *pipeline, const GlobalBatch *batch, const StepContext *step);
