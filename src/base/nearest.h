// Finds the likeliest intended word: set `typed`, offer each candidate, then read `best`.
#pragma once

#include <stddef.h>

typedef struct {
    const char *typed;
    const char *best; // NULL while nothing is close
    size_t distance;
} Nearest;

void nearest_offer(Nearest *nearest, const char *candidate);
