// Writes files into a hidden subfolder and then moves them into place, so that a failure during
// writing leaves the destination folder unchanged. Writing a temporary folder and renaming it would
// not work, because the destination may be a mount point.
#pragma once

#include <jansson.h>

#include "base/file.h"
#include "io/storage/lock.h"

typedef struct {
    char *folder;     // the destination
    char *partial;    // the hidden subfolder
    StorageLock lock; // held only by the process that calls staging_begin()
    bool created;     // staging_begin() had to create `folder`
    bool on_bucket;
    Lease *lease; // the lease of `lock`, or a parent folder's lease that the caller sets
} Staging;

Staging staging_at(const char *folder);

// Several processes may write files, but only one of them calls these two functions.
// staging_begin() creates and locks the folder. staging_commit() removes the old files for which
// `is_stale` is true (all of them if it is NULL), and moves the new files in. `marker` names the
// file by which readers recognize the folder's contents, such as a manifest. That file is moved
// last, or first if `marker_first` is set.
bool staging_begin(Staging *staging, double lease_seconds, const Notes *notes, Error *error);
bool staging_commit(Staging *staging, bool (*is_stale)(const char *file), const char *marker,
                    bool marker_first, Error *error);

// Removes any files that are still in the hidden subfolder, and releases the lock.
void staging_close(Staging *staging);

// Writes an indented JSON file in the hidden subfolder.
bool staging_write_json(const Staging *staging, const char *file, const json_t *json, Error *error);

// The path of a file in the hidden subfolder. The caller frees it.
char *staging_path(const Staging *staging, const char *file);
