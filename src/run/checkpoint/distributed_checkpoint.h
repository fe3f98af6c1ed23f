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

// Writes one rank's shard, and describes its slices in the JSON object `tensors`. Rank 0's
// description later goes into the manifest. Every other rank writes its description to a JSON file
// of its own, called a listing, so that no rank has to hold all the descriptions. Such a rank also
// appends its listing's name and checksum to the array `listings`.
bool checkpoint_write_shard(const char *folder, int rank, Device *device, const SliceList *slices,
                            json_t *tensors, json_t *listings, Error *error);

// Checks that this host sees the other ranks' listing files. Older checkpoints are pruned once the
// new one is committed, so the new one must really be complete.
bool checkpoint_check_present(const char *folder, const json_t *listings, Error *error);

// Writes the manifest. `tensors` describes rank 0's slices. `state` is the run's non-tensor state.
bool checkpoint_commit(const char *folder, json_t *tensors, json_t *listings, json_t *state,
                       Error *error);

// A reader falls back to an older checkpoint if one is damaged. A refused checkpoint may be intact
// but cannot be used, for example because its format is too new, and the reader then stops with an
// error. The values are in order of severity, because comm_sync_error() returns the highest value
// of any rank.
typedef enum { CHECKPOINT_OK, CHECKPOINT_DAMAGED, CHECKPOINT_REFUSED } CheckpointStatus;

// On success the caller owns `*manifest`. A newer format version is refused.
CheckpointStatus checkpoint_read_manifest(const char *folder, json_t **manifest, Error *error);

// Reads the listing file that one entry of the manifest's `listings` names. Returns a new
// reference, or NULL.
json_t *checkpoint_read_listing(const char *folder, json_t *listing, Error *error);

// The checksum of a manifest or a listing. It does not depend on white space or key order.
ShortText json_checksum(const json_t *json);

// Loads this rank's `slices` from the stored slices that overlap them, and verifies the stored
// slices' checksums. It starts with the shard of `rank`, so under an unchanged layout each rank
// reads only its own files.
bool checkpoint_load(const char *folder, const json_t *manifest, int rank, Device *device,
                     const SliceList *slices, Error *error);

// Opens the checkpoint as an archive that omits the optimizer's moments. Close the archive even if
// this fails.
bool checkpoint_open_weights(Archive *archive, const char *folder, const json_t *manifest,
                             Error *error);
