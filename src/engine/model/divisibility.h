// Whether a layout divides a recipe over some ranks.
#pragma once

#include "engine/parallel/layout.h"

typedef enum { TP, CP, PP, EP, VP, AXES } ParallelAxis;

typedef struct {
    int64_t n[AXES];
} ParallelSizes;

extern const char *const AXIS_KEYS[AXES];

int64_t data_parallel_size(ParallelSizes sizes, int64_t ranks);

// The least divisor above `after`, or 0.
int64_t next_divisor(int64_t number, int64_t after);

// `given` is the number of chunks in parallel.layout, or 0.
bool check_divisible(const EngineSettings *settings, ParallelSizes sizes, int64_t ranks,
                     int64_t given, Error *error);

// Checks that the recipe divides over the ranks, and resolves its batch sizes. `host_ranks` is the
// default of parallel.domain.
bool layout_create(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                   Error *error);

// The same, but it fails quickly, with no list of nearby layouts.
bool layout_try(Layout *layout, EngineSettings *settings, int rank, int ranks, int host_ranks,
                Error *error);
