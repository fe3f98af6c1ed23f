// Hugging Face export: writes a model folder or a PEFT adapter, from a run or from another model.
#pragma once

#include "config/recipe.h"
#include "engine/comm/comm.h"

typedef enum { EXPORT_AUTO, EXPORT_BF16, EXPORT_FP8, EXPORT_FP32 } ExportPrecision;
typedef enum { ADAPTERS_MERGED, ADAPTERS_PEFT, ADAPTERS_NONE } AdapterForm;

typedef struct {
    const Recipe *recipe; // model.weights is the source; layers or experts may be dropped
    const char *folder;
    ExportPrecision precision;
    AdapterForm adapters;
    int64_t step; // the checkpoint's step; 0 for the newest
    int64_t shard_bytes;
    bool overwrites;
} ExportRequest;

typedef struct {
    int64_t step; // 0 if the source is not a run
    int64_t tensors, shards, bytes;
} ExportResult;

// Collective: each rank writes some of the shards. A failure leaves the folder as it was.
bool export_write(const ExportRequest *request, Comm *comm, ExportResult *result,
                  const Notes *notes, Error *error);
