// The safetensors files of one folder, opened as they are needed.
#pragma once

#include "io/storage/safetensors.h"

// One file is open at a time: a model may have more shards than a process may open.
typedef struct {
    char *folder;
    char *name; // of the open file
    SafetensorsReader reader;
} Shards;

// The named file, open until the next call; or NULL. The name must not lead out of the folder.
const SafetensorsReader *shards_open(Shards *shards, const char *name, Error *error);
void shards_close(Shards *shards);
