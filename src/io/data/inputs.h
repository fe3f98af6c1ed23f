// Expands an item of data.path (a file, a folder or a glob pattern) into classified input files.
#pragma once

#include "io/data/classify.h"

// A zeroed struct is an empty list.
typedef struct {
    InputFile *items;
    size_t count;
} Inputs;

// Appends the files under a folder, or a pattern's matches, sorted by name. It skips the run's
// folder, the cache, the dataset at prefix `output` (may be NULL), and splits that are not needed.
bool inputs_add(Inputs *inputs, DataContext *context, const char *path, const char *output,
                Error *error);
void inputs_append(Inputs *inputs, InputFile input);
void inputs_remove_skipped(Inputs *inputs);
void inputs_free(Inputs *inputs);

// Sets the error for mixing conversations with documents in one corpus, and returns false.
bool fail_mixed_inputs(const char *conversations, const char *other, Error *error);
