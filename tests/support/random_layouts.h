// Seeded draws of small recipes, and of layouts for them.
#pragma once

#include "support/layouts.h"

const char *random_model(uint64_t *counter);

// Draws layouts until one is valid.
Split random_split(uint64_t *counter, const char *model, int64_t sequences, int64_t seq_len);
