// Preprocesses text and rows into an indexed dataset, in the cache or at a given prefix.
#pragma once

#include "io/data/indexed_dataset.h"
#include "io/data/inputs.h"

// Opens the cached dataset for these inputs, building it if needed. Close it even after a failure.
bool prepare_cached(IndexedDataset *file, DataContext *context, Inputs inputs, Error *error);

typedef struct {
    char *prefix; // an absolute path, which the caller frees even after a failure
    int64_t tokens;
} Prepared;

// Tokenizes all of data.path into an indexed dataset. `out` is its path prefix, with or without
// .bin. It never overwrites a dataset that Moxie did not make. Only users who can read all the
// inputs can read the output.
bool prepare_to(const char *out, DataContext *context, Prepared *prepared, Error *error);
