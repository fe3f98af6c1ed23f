// The data that a run's weights were trained on, as hashes. A run that starts from those weights
// holds none of it out, whatever has since been renamed, edited, joined or prepared.
#pragma once

#include "io/data/component.h"

// All zeros is the empty set.
typedef struct {
    uint64_t *items; // sorted
    size_t count;
} HashSet;

// All zeros is no data.
typedef struct {
    HashSet trained;  // by the run, and by the runs that its weights came from
    HashSet held_out; // by the run, which therefore has not learned it
} SeenData;

// What the recipe's starting weights have seen. A run keeps its own copy of that, so that its split
// outlives the run that it started from. Free `seen` whether or not this succeeds.
bool seen_read(SeenData *seen, const Recipe *recipe, Error *error);
void seen_free(SeenData *seen);

// Whether those tokens of the document were trained on. For a conversation they are all of it.
bool seen_has(const SeenData *seen, const BlendComponent *component, int64_t document,
              Range tokens);

// Adds to the `unused` of a part of validation files whatever of it was trained on.
void seen_leave_out(const SeenData *seen, BlendComponent *component, DataContext *context);

bool seen_is_recorded(const char *run);

// Records `before` in the run's folder, and also what the run will have seen: that and the first
// `training_count` parts. The rest are validation files.
bool seen_write(const SeenData *before, const BlendComponent *components, size_t training_count,
                size_t count, DataContext *context, Error *error);
