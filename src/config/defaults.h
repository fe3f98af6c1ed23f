// Defaults that depend on what else is given.
#pragma once

#include "config/entries.h"

// A folder of weights that is given over a recipe brings its own config, in place of the recipe's.
void defaults_prefer_weights_config(Entries *entries, const Notes *notes);

// Fine-tuning has a length, rates and a decay of its own. `resumes_lora` says that lora.rank will
// come from the run that is resumed.
void defaults_add_fine_tuning(Entries *entries, bool resumes_lora);

// A run that goes on from another, with some of the same data, must not hold out what that one was
// trained on. So it divides the data as that one did, unless it is told how.
void defaults_add_parents_split(Entries *entries, const Notes *notes);

// Data that is given over a benchmark's recipe makes it a real run: it is read, routed and saved.
// But a run that is resumed with the data that it was `stored` with goes on as it began.
void defaults_undo_benchmark(Entries *entries, const Entries *stored, const Notes *notes);
