// Gives a card evidence from runs that were made elsewhere, such as on a cluster.
#pragma once

#include "config/recipe.h"
#include "tools/verify/card.h"
#include "tools/verify/values.h"

// What Recipe.train runs on, as one rank of this machine. A new reference, or NULL.
json_t *hardware_here(const TrainSettings *train, Error *error);

// Adds its lines as `name`, up to `last_step`. It replaces the evidence's recipe, with paths as
// for portable_run_recipe(); and once the run has ended, its hardware, commit and date.
bool evidence_add_run(json_t *evidence, const char *name, const char *folder, int64_t last_step,
                      const json_t *path_names, Error *error);

// `name` is pretrain, a timed item's or a tuning run's. It takes as many steps as that has.
bool verify_record(Card *card, const char *name, const StringList *folders, Error *error);
