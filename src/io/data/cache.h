// The folder data.cache, which keeps what is slow to make from the data. It may be emptied whenever
// nothing is being prepared.
#pragma once

#include "base/bytes.h"
#include "io/data/context.h"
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

// It sees a file in blocks, whose size is a multiple of 8 but for the last. `visit` may be NULL.
typedef struct {
    void (*visit)(void *context, const unsigned char *block, int64_t size);
    void *context;
} Visitor;

// Reads a mapped file through, leaving none of it resident, and returns its XXH3.
uint64_t mapping_scan(Mapping mapping, DataContext *data_context, const char *path,
                      Visitor visitor);

// Zeroed memory. If large it has a nameless file, except on a bucket, so it need not stay resident.
Mapping cache_scratch(const DataContext *data_context, int64_t size);
