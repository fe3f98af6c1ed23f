// A recipe's layout, and the one most like it on another number of devices.
#pragma once

#include "config/recipe.h"
#include "engine/model/divisibility.h"

extern const char *const AXIS_KEYS[AXES];

Sizes sizes_of(const Recipe *recipe);
int64_t data_ranks(Sizes sizes, int64_t devices);

// No axis grows, and those that the command line gives stay.
Sizes likest_sizes(const Recipe *recipe, int64_t devices);

// The fewest that the command line's axes need.
int64_t pinned_devices(const Recipe *recipe);
