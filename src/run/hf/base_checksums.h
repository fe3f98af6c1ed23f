// The checksum of each tensor in a run's base, by which any later change to it is seen.
#pragma once

#include "run/checkpoint/archive.h"

// `files` gives, for each tensor's name, its file in `folder`. This adds the XXH3-64 of the
// tensor's bytes to `checksums`. `pulse` is as an Archive's.
bool base_checksums_take(json_t *checksums, const char *folder, json_t *files,
                         atomic_llong *on_progress, Error *error);

// Each tensor in `checksums`, which may be NULL, will be verified before it is first read.
void base_checksums_expect(Archive *archive, json_t *checksums);
