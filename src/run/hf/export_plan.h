// Which tensors an export writes, in which types, and to which files.
#pragma once

#include "run/hf/export.h"
#include "run/hf/import.h"
#include "run/hf/pack.h"

typedef struct {
    char file[64];
    const Packed *items;
    size_t count;
    int64_t bytes;
    bool is_own; // this rank writes it
} PlannedShard;

// It must not move once made.
typedef struct {
    const ExportRequest *request;
    const Comm *comm;
    Recipe recipe; // a view of the request's, with the run's adapters unless they are merged
    WeightSource source;
    Import import;
    Pack pack;
    PlannedShard *shards;
    size_t shard_count;
    int64_t bytes;
} ExportPlan;

// Collective. Each rank checks what its own shards will need. Free the plan in any case.
bool export_plan(ExportPlan *plan, const ExportRequest *request, Comm *comm, const Notes *notes,
                 Error *error);
void export_plan_free(ExportPlan *plan);
