// The files of data.path and data.validation_path, sorted into corpora, with each content once.
#pragma once

#include "io/data/inputs.h"

// The files of one corpus.
typedef struct {
    Inputs inputs;
    bool has_validation; // other files are held out in place of a share of these
    int64_t owner; // of held-out files: the corpus that they validate, or -1 for a whole blend
} FileSet;

// First there is a set for each part of the blend, and then come the sets that are held out.
typedef struct {
    FileSet *items;
    size_t training_count, count;
} FileSets;

// `output` is as for inputs_add(). Free the sets whether or not this succeeds.
bool file_sets_find(FileSets *sets, DataContext *context, const char *output, Error *error);
void file_sets_free(FileSets *sets);
