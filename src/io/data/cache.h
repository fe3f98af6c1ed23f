// The folder data.cache, which keeps what is slow to make from the data. It may be emptied whenever
// nothing is being prepared.
#pragma once

#include "io/data/mapping.h"

// The caller frees these. The second creates nothing.
char *cache_folder(const DataContext *context);
char *cache_path(const DataContext *context, uint64_t key, const char *extension);

// A folder that this creates is private.
bool cache_create(const DataContext *context, Error *error);

// Whether the folder's owner has opened it to a group on purpose, with `chmod g+ws`.
bool cache_is_shared(const char *folder);

// A number that takes reading the whole of some files.
typedef struct {
    const char *name;
    StringList files;
    bool (*compute)(DataContext *context, const void *argument, uint64_t *value, Error *error);
    const void *argument;
    uint64_t variant; // whatever else the number depends on
} CachedValue;

// For large files it is kept, for as long as their sizes, times and inodes stay the same.
bool cache_get_or_compute(DataContext *context, const CachedValue *cached, uint64_t *value,
                          Error *error);

// A hash of the files' content, in order.
bool cache_hash_files(DataContext *context, StringList files, uint64_t *hash, Error *error);

// Zeroed memory. If large it has a nameless file, except on a bucket, so it need not stay resident.
Mapping cache_scratch(const DataContext *context, int64_t size);

// Marks the entry at `prefix` as used, and keeps every process from removing it until the mapping
// is closed. The mapping is none if there is no such entry.
Mapping cache_pin(const char *prefix);

// Closes to other users what an earlier release left open. Then it removes entries that no one
// holds, the least recently used first, until the cache is small enough.
void cache_evict(const DataContext *context);
