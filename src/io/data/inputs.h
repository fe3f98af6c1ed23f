// The files that an item of data.path stands for, and what each holds.
#pragma once

#include "io/data/classify.h"

// All zeros is an empty list.
typedef struct {
    InputFile *items;
    size_t count;
} Inputs;

// A folder stands for the files in and under it, and a pattern for its matches. They come by name,
// without the run's folder, the cache, the dataset at the prefix `output`, which may be NULL, and
// the splits that the intake has no use for.
bool inputs_add(Inputs *inputs, DataContext *context, const char *path, const char *output,
                Error *error);
void inputs_append(Inputs *inputs, InputFile input);
void inputs_remove_skipped(Inputs *inputs);
void inputs_free(Inputs *inputs);

// Refuses to join what holds conversations to what does not.
bool refuse_mixture(const char *conversations, const char *other, Error *error);
