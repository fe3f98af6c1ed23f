// Splits the data into training and validation, with deduplication between the two.
//
// Each component of the blend proposes candidates for validation (conversations, or pieces of
// text), and the training data is searched for duplicates of them.
//
// A candidate is held out with all of its duplicates, or not at all. Training data that duplicates
// a validation file is dropped, and data that the initial weights were trained on is never held
// out. The split does not depend on train.seed.
#pragma once

#include "io/data/seen.h"

// Sets each component's `validation` and `unused`. The first `training_count` are for training, and
// the rest are validation files. A component that is too large to search for duplicates keeps a
// pointer to `held_out`, the index of validation text, and gives duplicates no loss instead.
bool split_components(BlendComponent *components, size_t training_count, size_t count,
                      const SeenData *seen, Excerpts *held_out, DataContext *context, Error *error);
