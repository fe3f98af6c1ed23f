// Groups the files of data.path and data.validation_path into corpora, without duplicate files.
#pragma once

#include "io/data/inputs.h"

// The files of one corpus.
typedef struct {
    Inputs inputs;
    bool has_validation; // this set has validation files, so data.validation is not applied
    int64_t owner;       // for validation files: their training set's index, or -1 for all sets
} FileSet;

// One training set for each component of the blend comes first, and then the validation sets.
typedef struct {
    FileSet *items;
    size_t training_count, count;
} FileSets;

// `output` is as for inputs_add(). Free the sets even after a failure.
bool file_sets_find(FileSets *sets, DataContext *context, const char *output, Error *error);
void file_sets_free(FileSets *sets);
