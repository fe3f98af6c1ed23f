// A stable counting sort of tokens' choices, which the router shares with sort_choices.
#pragma once

#include "engine/backend/cuda/kernels/launch.cuh"
#include "engine/backend/cuda/workspace/routing.h"

struct ChoiceSort {
    SortChoicesArgs args; // `slot_choices` is optional
    ChoiceCounts counts;
    bool every_choice;    // counts, and not only a row's first in each bucket
    const float *weights; // optional [T, K], which go to their slots in the next
    float *slot_weights;
};

// Fills `counts`, and writes nothing else.
void count_choices(const ChoiceSort &sorting);

void sort_into_slots(const ChoiceSort &sorting);

__device__ __forceinline__ int32_t &count_before(const ChoiceCounts &counts, int bucket,
                                                 int chunk) {
    return counts.before[bucket * (counts.chunks + 1) + chunk];
}
