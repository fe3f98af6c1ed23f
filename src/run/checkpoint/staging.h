// Writes files into a hidden subfolder and then moves them into place, so that a failure leaves the
// folder unchanged. Unlike renaming a whole folder, this works on a mount point.
#pragma once

#include <jansson.h>

#include "base/file.h"
#include "io/storage/lock.h"

typedef struct {
    char *folder;
    char *partial;    // the hidden subfolder
    StorageLock lock; // held only by the process that calls staging_begin()
    bool created, on_bucket;
    Lease *lease; // the lease of `lock`, or a parent folder's lease that the caller sets
} Staging;

Staging staging_at(const char *folder);

// Only one process calls these two. staging_begin() creates and locks the folder. staging_commit()
// removes the files for which `is_stale` is true, and moves the new files in. `key` names the file
// that marks the folder for readers, such as a manifest. It is moved last, or first if `key_first`
// is set.
bool staging_begin(Staging *staging, double lease_seconds, const Notes *notes, Error *error);
bool staging_commit(Staging *staging, bool (*is_stale)(const char *file), const char *key,
                    bool key_first, Error *error);

// Discards what was not committed.
void staging_close(Staging *staging);

// Writes an indented JSON file in the hidden subfolder.
bool staging_write_json(const Staging *staging, const char *file, const json_t *json, Error *error);

// The path of a file in the hidden subfolder. The caller frees it.
char *staging_path(const Staging *staging, const char *file);
