// A run's checkpoints: one folder for each saved step, under a root.
#pragma once

#include "config/setting.h"

char *store_step_folder(const char *root, int64_t step);

// The steps that have a manifest, ascending. The caller frees `items`.
bool store_list(const char *root, IntegerList *steps, Error *error);

// Keeps a step from being pruned, until the descriptor that this returns is closed. It may be -1.
int store_hold(const char *root, int64_t step);

// Removes all but the newest `keep` (0 keeps all), and what interrupted saves left behind.
bool store_prune(const char *root, int64_t keep, Error *error);

// Renames a step's folder, so that it is neither used, pruned nor overwritten.
bool store_set_aside(const char *root, int64_t step, Error *error);
