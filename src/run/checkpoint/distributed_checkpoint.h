// Distributed checkpointing. A checkpoint is a folder with one safetensors shard per rank, and a
// manifest that says where each stored slice lies in its global tensor. The manifest is written
// last and atomically, so an unfinished folder is never mistaken for a checkpoint.
// docs/reference/checkpoints.md has the format.
#pragma once

#include "engine/model/slices.h"
#include "run/checkpoint/archive.h"

#define RANK_FILE_PREFIX "rank-"
#define SHARD_FORMAT RANK_FILE_PREFIX "%05d.safetensors"

enum { CHECKPOINT_VERSION = 2 };
extern const char CHECKPOINT_MANIFEST[];

// The shape of the global tensor that a slice belongs to, and the slice's position in that tensor.
Shape slice_global_shape(const Slice *slice);
Region slice_region(const Slice *slice);

// Writes one rank's shard, and describes its slices in the JSON object `tensors`. So that no rank
// has to hold all the descriptions, each rank but 0 also writes `tensors` to a file of its own, a
// listing. It appends that file's manifest entry to `listings`.
bool checkpoint_write_shard(const char *folder, int rank, Device *device, const SliceList *slices,
                            json_t *tensors, json_t *listings, Error *error);

// Checks that this host sees the other ranks' listing files. Older checkpoints are pruned once the
// new one is committed, so the new one must really be complete.
bool checkpoint_check_present(const char *folder, const json_t *listings, Error *error);

// Writes the manifest. `tensors` describes rank 0's slices. `state` is the run's non-tensor state.
bool checkpoint_commit(const char *folder, json_t *tensors, json_t *listings, json_t *state,
                       Error *error);

// A reader falls back to an older checkpoint if one is damaged, and stops if one is refused. The
// values are in order of severity, for comm_sync_error().
typedef enum { CHECKPOINT_OK, CHECKPOINT_DAMAGED, CHECKPOINT_REFUSED } CheckpointStatus;

// On success the caller owns `*manifest`. A newer format version is refused.
CheckpointStatus checkpoint_read_manifest(const char *folder, json_t **manifest, Error *error);

// Reads the file of an entry in the manifest's `listings`. Returns a new reference, or NULL.
json_t *checkpoint_read_listing(const char *folder, json_t *listing, Error *error);

// The checksum of a manifest or a listing. It does not depend on white space or key order.
ShortText json_checksum(const json_t *json);

// Fills the slices from the stored slices that overlap them, and verifies their checksums. It
// starts with the shard of `rank`, so under an unchanged layout each rank reads only its own files.
bool checkpoint_load(const char *folder, const json_t *manifest, int rank, Device *device,
                     const SliceList *slices, Error *error);

// Opens the checkpoint without the optimizer's moments. Close the archive even if this fails.
bool checkpoint_open_weights(Archive *archive, const char *folder, const json_t *manifest,
                             Error *error);
