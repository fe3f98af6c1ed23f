// Records hashes of a run's training data. A run that starts from its weights keeps that data out
// of validation, even after the files were renamed, edited, concatenated or preprocessed.
#pragma once

#include "io/data/component.h"

typedef struct {
    uint64_t *items; // sorted
    size_t count;
} HashSet;

// A zeroed struct records no data.
typedef struct {
    HashSet trained;  // the training data of the run and of its ancestors
    HashSet held_out; // the run's validation data
} SeenData;

// Reads what the initial weights were trained on. A run keeps its own copy, so that its split stays
// the same if the earlier run is deleted. Free `seen` even after a failure.
bool seen_read(SeenData *seen, const Recipe *recipe, Error *error);
void seen_free(SeenData *seen);

// Whether `tokens`, a range within the document, was trained on. Conversations are tested whole.
bool seen_has(const SeenData *seen, const BlendComponent *component, int64_t document,
              Range tokens);

// `component` consists of validation files. Adds whatever was trained on to its `unused` set.
void seen_leave_out(const SeenData *seen, BlendComponent *component, DataContext *context);

bool seen_is_recorded(const char *run);

// Writes the hashes from before this run, and those from after it, to the run's folder. The first
// `training_count` components are for training, and the rest are validation files.
bool seen_write(const SeenData *before, const BlendComponent *components, size_t training_count,
                size_t count, DataContext *context, Error *error);
