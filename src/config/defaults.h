// Defaults that depend on which other settings are given.
#pragma once

#include "config/entries.h"

// If model.weights comes from a later source than model.config, the weights' own config is used.
void defaults_prefer_weights_config(Entries *entries, const Notes *notes);

// Adds fine-tuning's default epochs, learning rate and weight decay. `resumes_lora` is true if
// lora.rank will come from the run that is being resumed.
void defaults_add_fine_tuning(Entries *entries, bool resumes_lora);

// A run that starts from another run's weights, and shares some of its data, must not validate on
// what that run trained on. So by default it takes that run's validation split.
void defaults_add_parents_split(Entries *entries, const Notes *notes);

// Giving data.path on top of a benchmark recipe turns off mock data and forced balance, and turns
// on checkpoints. If the resumed run already had a data.path, its `stored` values are kept.
void defaults_undo_benchmark(Entries *entries, const Entries *stored, const Notes *notes);
