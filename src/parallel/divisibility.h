// Whether a layout divides a recipe over some ranks.
#pragma once

#include "parallel/chunks.h"

typedef enum { TP, CP, PP, EP, VP, AXES } Axis;

typedef struct {
    int64_t n[AXES];
} Sizes;

// `given` is the number of chunks in parallel.layout, or 0. The error lists nearby layouts that do.
bool check_divisible(const Recipe *recipe, Sizes sizes, int64_t ranks, int64_t given, Error *error);
