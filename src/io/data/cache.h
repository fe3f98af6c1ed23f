// The folder data.cache, which keeps what is slow to make from the data. It may be emptied whenever
// nothing is being prepared.
#pragma once

#include "io/data/mapping.h"

// The caller frees these. The second creates nothing.
char *cache_folder(const DataContext *data_context);
char *cache_path(const DataContext *data_context, uint64_t key, const char *extension);

// A folder that this creates is private.
bool cache_create(const DataContext *data_context, Error *error);

// Whether the folder's owner has opened it to a group on purpose, with `chmod g+ws`.
bool cache_is_shared(const char *folder);

// A number that takes reading the whole of some files.
typedef struct {
    const char *name;
    StringList files;
    bool (*measure)(DataContext *data_context, const void *context, uint64_t *value, Error *error);
    const void *context;
    uint64_t variant; // whatever else the number depends on
} Measurement;

// For large files it is kept, for as long as their sizes, times and inodes stay the same.
bool cache_measure(DataContext *data_context, const Measurement *measurement, uint64_t *value,
                   Error *error);

// A hash of the files' content, in order.
bool cache_hash_files(DataContext *data_context, StringList files, uint64_t *hash, Error *error);

// Zeroed memory. If large it has a nameless file, except on a bucket, so it need not stay resident.
Mapping cache_scratch(const DataContext *data_context, int64_t size);

// Marks the entry at `prefix` as used, and keeps every process from removing it until the mapping
// is closed. The mapping is none if there is no such entry.
Mapping cache_hold(const char *prefix);

// Closes to other users what an earlier release left open. Then it removes entries that no one
// holds, the least recently used first, until the cache is small enough.
void cache_tidy(const DataContext *data_context);
