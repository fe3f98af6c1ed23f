// Shared by the sparse attention kernels: the keys that a query attends to, and deterministic dK.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

// The keys of one query: its top-k selection, or without a selection all its visible keys.
struct AttendedKeys {
    const int32_t *selected; // null without a selection
    int start, count;

    // Returns the key in a slot, or -1 past the last slot. Keys are in ascending order.
    __device__ __forceinline__ int key(int slot) const {
        return slot >= count ? -1 : selected ? __ldg(selected + slot) : start + slot;
    }

    // Returns how many of the keys are less than `bound`.
    __device__ __forceinline__ int slots_before(int bound) const {
        if (!selected)
            return max(0, min(bound - start, count));
        int low = 0, high = count;
        while (low < high) {
            const int middle = (low + high) / 2;
            if ((unsigned)__ldg(selected + middle) < (unsigned)bound) // -1 sorts last
                low = middle + 1;
            else
                high = middle;
        }
        return low;
    }
};

__device__ __forceinline__ AttendedKeys attended_keys(const Tensor &selection,
                                                      const CausalMask &causal_mask,
                                                      int64_t query) {
    const int start = *row_of<int32_t>(causal_mask.starts, query);
    AttendedKeys keys = {nullptr, start, (int)causal_mask_token(&causal_mask, query) + 1 - start};
    if (tensor_present(selection)) {
        keys.selected = row_of<int32_t>(selection, query);
        keys.count = min(keys.count, (int)selection.cols);
        if (keys.key(keys.count - 1) < 0) // the selection has fewer keys than are visible
            keys.count = keys.slots_before(INT32_MAX);
    }
    return keys;
}
