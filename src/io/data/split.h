// Divides the parts' data between training and validation, so that no document is on both sides.
//
// Each part proposes candidates, and then the corpora are searched for copies of them. A candidate
// is held out with all its copies, or not at all. Copies of what is in validation files go unused.
// Nothing that the starting weights have seen is held out. The result does not depend on
// train.seed.
#pragma once

#include "io/data/seen.h"

// Sets each part's `validation` and `unused`. The first `training_count` are for training, and the
// rest are validation files. Parts that are too large to search refer to `held_out` from then on.
bool split_components(BlendComponent *components, size_t training_count, size_t count,
                      const SeenData *seen, Excerpts *held_out, DataContext *context, Error *error);
