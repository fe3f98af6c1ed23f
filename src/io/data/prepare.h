// Tokenizes text and JSON Lines into a dataset, on train.threads threads. The result, and the fault
// that is reported, are the same for any number of them.
#pragma once

#include "io/data/indexed_dataset.h"
#include "io/data/inputs.h"

// Opens the cache's dataset for these inputs, having made it if no one has. Close the file whether
// or not this succeeds.
bool prepare_cached(IndexedDataset *file, DataContext *context, Inputs inputs, Error *error);

typedef struct {
    char *prefix; // absolute; the caller frees it, whether or not the preparing succeeds
    int64_t tokens;
} Prepared;

// All of data.path, into the dataset whose prefix or .bin is `out`. It replaces only one that Moxie
// made, and is no more readable than its inputs.
bool prepare_to(const char *out, DataContext *context, Prepared *prepared, Error *error);
