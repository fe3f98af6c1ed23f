// A counting sort of rows into the buckets of their chosen experts.
#include "engine/backend/cpu/internal.h"

// Of choice k, or -1 if it is in none, or in one that an earlier choice is in.
static int64_t new_bucket(const SortChoicesArgs *a, const int32_t *choices, int64_t k) {
    const Range all = {a->first_expert, (a->offsets.cols - 1) * a->experts_each};
    if (!range_has(all, choices[k]))
        return -1;
    const int64_t bucket = (choices[k] - all.first) / a->experts_each;
    const Range experts = {all.first + bucket * a->experts_each, a->experts_each};
    while (k-- > 0) {
        if (range_has(experts, choices[k]))
            return -1;
    }
    return bucket;
}

void cpu_sort_choices(const Backend *backend, const SortChoicesArgs *a, Workspace *workspace) {
    const int64_t chosen = a->experts.cols;
    int32_t *offsets = tensor_at(a->offsets, 0, 0), *slots = (int32_t *)a->slots.data;
    memset(offsets, 0, (size_t)tensor_bytes(a->offsets));
    for (int64_t t = 0; t < a->experts.rows; t++) {
        for (int64_t k = 0; k < chosen; k++) {
            const int64_t bucket = new_bucket(a, tensor_at(a->experts, t, 0), k);
            if (bucket >= 0)
                offsets[bucket + !slots]++;
            if (slots)
                slots[t * chosen + k] = (int32_t)bucket;
        }
    }
    for (int64_t bucket = 1; bucket < a->offsets.cols; bucket++)
        offsets[bucket] += offsets[bucket - 1];
    if (!slots)
        return;
    // Filling each bucket from its end leaves its offset at its start.
    REQUIRE(offsets[a->offsets.cols - 1] <= a->slot_rows.rows);
    for (int64_t i = tensor_elements(a->experts) - 1; i >= 0; i--) {
        if (slots[i] < 0)
            continue;
        slots[i] = --offsets[slots[i]];
        *(int32_t *)tensor_at(a->slot_rows, slots[i], 0) = (int32_t)(i / chosen);
        *(int32_t *)tensor_at(a->slot_choices, slots[i], 0) = (int32_t)i;
    }
}
