// The probe's output: whole F32 tensors, from the boxes that the ranks have. Rank 0 alone writes
// it, a piece at a time, so no rank holds more than its share and the hosts need no common folder.
#pragma once

#include <stdio.h>

#include "engine/backend/device.h"
#include "engine/comm/comm.h"
#include "io/storage/safetensors.h"

typedef struct {
    Comm *comm;
    SafetensorsWriter writer; // every rank declares the tensors
    FILE *async_writer;       // the other ranks' pieces wait here until rank 0 is free for them
    bool ok;
    Error error;
} ProbeFile;

// By its metadata, since a reference from another stack has the same tensors.
bool is_probe_file(const char *path);

// Collective.
bool probe_file_begin(ProbeFile *file, const char *path, Error *error);

// Adds a box to tensor `number`, which counts as a matrix with its last size as the width.
void probe_file_add(ProbeFile *file, size_t number, int64_t row, int64_t col, Device *device,
                    Tensor box);

// Collective.
bool probe_file_commit(ProbeFile *file, Error *error);
void probe_file_close(ProbeFile *file);
