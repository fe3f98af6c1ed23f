// One checkpoint: a folder of safetensors shards, and a manifest that says where each stored slice
// lies in its global tensor. docs/checkpoints.md has the format.
//
// The manifest is written last and atomically, so a folder is a checkpoint only once it is whole.
#pragma once

#include <jansson.h>

#include "model/slices.h"

enum { CHECKPOINT_VERSION = 1 };
extern const char CHECKPOINT_MANIFEST[];

// Writes the slices to a new shard, and lists them in the JSON object `tensors`.
bool checkpoint_write_shard(const char *folder, const char *file, Device *device,
                            const SliceList *slices, json_t *tensors, Error *error);

// Adds the slices that another shard's `tensors` list.
void checkpoint_merge(json_t *tensors, json_t *more);

// `state` is whatever else the run needs to go on.
bool checkpoint_commit(const char *folder, json_t *tensors, json_t *state, Error *error);

typedef enum { MANIFEST_GOOD, MANIFEST_DAMAGED, MANIFEST_TOO_NEW } ManifestStatus;

// If it is good, the caller owns `*manifest`. If not, `error` says why.
ManifestStatus checkpoint_read_manifest(const char *folder, json_t **manifest, Error *error);

// Fills the slices from whichever stored ones overlap them, verifying each one's checksum.
bool checkpoint_load(const char *folder, const json_t *manifest, Device *device,
                     const SliceList *slices, Error *error);
