// Records hashes of a run's training data, so that a later run whose model.weights is this run can
// exclude that data from its validation set (decontamination). The hashes are of the content, so
// they do not depend on file names or formats.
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

// Loads the hashes of the data that model.weights was trained on. A resumed run reads the copy in
// its own folder, so that its validation split stays the same if the earlier run is deleted. Free
// `seen` even after a failure.
bool seen_read(SeenData *seen, const Recipe *recipe, Error *error);
void seen_free(SeenData *seen);

// Whether `tokens`, a range within the document, was trained on. Conversations are tested whole.
bool seen_has(const SeenData *seen, const BlendComponent *component, int64_t document,
              Range tokens);

// Excludes data that was trained on from a component of validation files, by adding those ranges to
// component->unused.
void seen_leave_out(const SeenData *seen, BlendComponent *component, DataContext *context);

bool seen_is_recorded(const char *run);

// Writes two records to the run's folder: the inherited hashes (`before`), and the record that
// later runs will read, which adds this run's data. The first `training_count` components are for
// training, and the rest are validation files.
bool seen_write(const SeenData *before, const BlendComponent *components, size_t training_count,
                size_t count, DataContext *context, Error *error);
