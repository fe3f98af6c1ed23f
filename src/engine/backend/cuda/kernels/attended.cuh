// The keys that one query attends to: those of its selection, or without one all that it sees.
#pragma once

#include "engine/backend/cuda/kernels/elements.cuh"

struct AttendedKeys {
    const int32_t *selected; // null without a selection
    int start, count;

    // Keys ascend with their slots. Past the last this is -1.
    __device__ __forceinline__ int key(int slot) const {
        return slot >= count ? -1 : selected ? __ldg(selected + slot) : start + slot;
    }

    // How many of them come before that key.
    __device__ __forceinline__ int slots_before(int bound) const {
        if (!selected)
            return max(0, min(bound - start, count));
        int low = 0, high = count;
        while (low < high) {
            const int middle = (low + high) / 2;
            if ((unsigned)__ldg(selected + middle) < (unsigned)bound) // -1 comes after all keys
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
        if (keys.key(keys.count - 1) < 0) // indexer_topk() leaves no place empty that it could fill
            keys.count = keys.slots_before(INT32_MAX);
    }
    return keys;
}
