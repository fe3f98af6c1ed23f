// Manages data.cache, the folder of tokenized datasets and file hashes. The user may empty it
// whenever nothing is being tokenized. Eviction touches only files that Moxie wrote.
#pragma once

#include "io/data/mapping.h"

// The caller frees these paths. Neither function creates anything on disk.
char *cache_folder(const DataContext *context);
char *cache_path(const DataContext *context, uint64_t key, const char *extension);

// Creates the cache folder if it is missing, with access for its owner only.
bool cache_create(const DataContext *context, Error *error);

// Whether the folder's owner has opened it to a group on purpose, with `chmod g+ws`.
bool cache_is_shared(const char *folder);

// A value that is computed by reading whole files, such as their hash.
typedef struct {
    const char *name;
    StringList files;
    bool (*compute)(DataContext *context, const void *argument, uint64_t *value, Error *error);
    const void *argument;
    uint64_t variant; // a hash of anything else that the value depends on
} CachedValue;

// Gets the value. For large files it is cached until a file's size, timestamp or inode changes.
bool cache_get_or_compute(DataContext *context, const CachedValue *cached, uint64_t *value,
                          Error *error);

// Hashes the contents of the files, in order.
bool cache_hash_files(DataContext *context, StringList files, uint64_t *hash, Error *error);

// Returns zeroed memory. A large block is backed by an unlinked file in the cache, so that the
// kernel can page it out. No file is used if the cache is on mounted object storage.
Mapping cache_scratch(const DataContext *context, int64_t size);

// Marks the entry at `prefix` as used, and protects it from eviction by any process until the
// returned mapping is closed. The mapping is empty if the entry does not exist.
Mapping cache_pin(const char *prefix);

// Evicts unpinned entries, least recently used first, until the cache fits data.cache_gib. It also
// revokes other users' access to files that an earlier release left readable.
void cache_evict(const DataContext *context);
