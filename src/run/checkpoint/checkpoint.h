// One checkpoint: a folder of safetensors shards, and a manifest that says where each stored slice
// lies in its global tensor. docs/checkpoints.md has the format.
//
// The manifest is written last and atomically, so a folder is a checkpoint only once it is whole.
#pragma once

#include <jansson.h>

#include "engine/model/slices.h"

enum { CHECKPOINT_VERSION = 2 };
extern const char CHECKPOINT_MANIFEST[];

// Writes the slices to a new shard, and lists them in the JSON object `tensors`.
bool checkpoint_write_shard(const char *folder, const char *file, Device *device,
                            const SliceList *slices, json_t *tensors, Error *error);

// Writes a shard's `tensors` to a file of their own, so that no rank has to hold those of all.
// Returns the entry for the manifest's `listings`, or NULL.
json_t *checkpoint_write_listing(const char *folder, const char *file, const json_t *tensors,
                                 Error *error);

// `listings` is an array of those, which may be empty. Older checkpoints are pruned once this one
// counts, so its other ranks' files must really be here.
bool checkpoint_check_present(const char *folder, const json_t *listings, Error *error);

// `state` is whatever else the run needs to go on.
bool checkpoint_commit(const char *folder, json_t *tensors, json_t *listings, json_t *state,
                       Error *error);

typedef enum { MANIFEST_GOOD, MANIFEST_DAMAGED, MANIFEST_TOO_NEW } ManifestStatus;

// If it is good, the caller owns `*manifest`. If not, `error` says why.
ManifestStatus checkpoint_read_manifest(const char *folder, json_t **manifest, Error *error);

// The `tensors` that one of a manifest's `listings` stands for, or NULL. The caller owns them.
json_t *checkpoint_read_listing(const char *folder, json_t *listing, Error *error);

// Fills the slices from whichever stored ones overlap them, verifying each one's checksum. It
// looks first at the shard of that `rank`, which under the same layout has them all.
bool checkpoint_load(const char *folder, const json_t *manifest, int rank, Device *device,
                     const SliceList *slices, Error *error);
