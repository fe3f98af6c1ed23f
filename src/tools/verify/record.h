// Turns the folders of training runs into evidence, whether they ran here or on a cluster.
#pragma once

#include "tools/verify/card.h"

// Describes the hardware that one rank on this machine would use, as a new reference.
json_t *hardware_here(const TrainSettings *train);

// Adds a run's metrics up to `last_step` under `name`. Replaces the evidence's recipe with the
// run's, using `path_names` as portable_run_recipe() does. If the run has ended, also replaces the
// evidence's hardware, commit and date.
bool evidence_add_run(json_t *evidence, const char *name, const char *folder, int64_t last_step,
                      const json_t *path_names, Error *error);

// Records runs made elsewhere as the card's evidence. `name` is pretrain, a performance item or a
// tuning run. Steps beyond those that the item needs are ignored.
bool verify_record(Card *card, const char *name, const StringList *folders, Error *error);
