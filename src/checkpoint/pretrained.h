// A Hugging Face model folder to start from: model.safetensors, or shards with an index.
#pragma once

#include "checkpoint/shards.h"
#include "model/slices.h"

typedef struct {
    Shards shards;
    json_t *files; // each tensor's shard
} Pretrained;

// Checks from the headers alone that the folder has exactly the table's tensors, apart from layers
// numbered `layers` and above. Close it whether or not this succeeds.
bool pretrained_open(Pretrained *model, const char *folder, const ParamTable *params,
                     int64_t layers, const Notes *notes, Error *error);
void pretrained_close(Pretrained *model);

// Writes the slice's rows from `first_row` on to the F32 tensor `out`.
bool pretrained_read_rows(Pretrained *model, const Slice *slice, int64_t first_row, Device *device,
                          Tensor out, bool must_be_finite, Error *error);
