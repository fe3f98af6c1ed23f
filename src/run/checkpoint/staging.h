// Fills a folder through a hidden one inside it, so that a failure leaves it as it was. Unlike
// renaming a whole folder, that works where a volume is mounted.
#pragma once

#include <jansson.h>

#include "base/file.h"
#include "io/storage/lock.h"

typedef struct {
    char *folder;
    char *draft;      // where the files are written
    StorageLock lock; // not held by a process that only writes files
    bool created, on_bucket;
    Lease *lease; // the caller may set an enclosing folder's lease; otherwise it is the lock's
} Staging;

Staging staging_at(const char *folder);

// One process calls these two. The first creates and locks the folder. The second removes the files
// that `is_stale` accepts, and moves the new ones in: `key` last, or with `key_first` first.
bool staging_begin(Staging *staging, double lease_seconds, const Notes *notes, Error *error);
bool staging_commit(Staging *staging, bool (*is_stale)(const char *file), const char *key,
                    bool key_first, Error *error);

// Discards what was not committed.
void staging_close(Staging *staging);

// These write a file of the draft.
bool staging_write_text(const Staging *staging, const char *file, const char *text, Error *error);
bool staging_write_json(const Staging *staging, const char *file, const json_t *json, Error *error);

// A file of the draft. The caller frees it.
char *staging_path(const Staging *staging, const char *file);
