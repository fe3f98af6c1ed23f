// Whether a layout divides a recipe over some ranks.
#pragma once

#include "engine/parallel/model_chunks.h"

typedef enum { TP, CP, PP, EP, VP, AXES } Axis;

typedef struct {
    int64_t n[AXES];
} Sizes;

// The least divisor above `after`, or 0.
int64_t next_divisor(int64_t number, int64_t after);

// `given` is the number of chunks in parallel.layout, or 0.
bool check_divisible(const EngineSettings *settings, Sizes sizes, int64_t ranks, int64_t given,
                     Error *error);

// Adds to the error of that check the nearby layouts that do divide. It takes milliseconds.
void suggest_layouts(const EngineSettings *settings, Sizes wanted, int64_t ranks, int64_t given,
                     Error *error);
