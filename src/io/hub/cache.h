// A model's folder in the cache that is shared with Hugging Face's own tools:
//
//   models--ORGANIZATION--MODEL/refs/REVISION            holds a commit hash
//                              /blobs/ETAG               a file's bytes
//                              /blobs/ETAG.incomplete    the bytes downloaded so far
//                              /snapshots/COMMIT/FILE    a link to its blob
//                              /.no_exist/COMMIT/FILE    marks a file that the commit lacks
//   .locks/models--ORGANIZATION--MODEL/ETAG.lock         held with flock() to write that blob
//
// Every name that is passed to these functions must have been validated by config/hub_name.h.
#pragma once

#include "config/hub_name.h"

typedef struct {
    char *folder, *locks;
} ModelCache;

ModelCache cache_at(const char *root, const char *repository);
void cache_free(ModelCache *cache);

// The paths of a commit's snapshot folder and of a blob. The caller frees them.
char *cache_snapshot(const ModelCache *cache, const char *commit);
char *cache_blob(const ModelCache *cache, const char *etag);

// Whether any of the commit's files is in the cache.
bool cache_has_files(const ModelCache *cache, const char *commit);

// Resolves a branch, tag or commit to a commit hash, or NULL if not cached. The caller frees it.
char *cache_read_ref(const ModelCache *cache, const char *revision);

// Creates the commit's snapshot folder, and records that the revision now points to that commit.
bool cache_add_commit(const ModelCache *cache, const char *revision, const char *commit,
                      Error *error);

bool cache_knows_absent(const ModelCache *cache, const char *commit, const char *file);
void cache_record_absent(const ModelCache *cache, const char *commit, const char *file);

// Sets `*lock` to a descriptor that holds the blob's lock until it is closed, or to -1 if another
// process holds the lock.
bool cache_try_lock(const ModelCache *cache, const char *etag, int *lock, Error *error);

// Returns how many bytes of the blob have been downloaded so far, by Moxie or another tool.
int64_t cache_partial_bytes(const ModelCache *cache, const char *etag);

// Links `path`, in a snapshot, to the blob. The caller holds the blob's lock.
bool cache_link(const ModelCache *cache, const char *etag, const char *path, Error *error);
