// ---- Expanded MLA, in which each head has separate keys and values
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

enum {
    EXPANDED_TILE = 64,          // keys per tile, and queries per tile in the backward pass
    EXPANDED_FORWARD_TILE = 128, // queries per tile in the forward pass
    EXPANDED_CHUNK = 8192,       // the most tokens per launch, for kernels that need workspace
    EXPANDED_HEADS_AT_ONCE = 16, // heads per launch of the dK and dV kernel
    EXPANDED_MAX_NOPE = 192,     // the largest head dimensions for the tensor-core kernels
    EXPANDED_MAX_ROPE = 64,
    EXPANDED_MAX_VALUE = 256,
};

typedef struct {
    int heads, nope, rope, value; // `rope` is the part of the key that all heads share
} HeadWidths;

HeadWidths expanded_widths(const ExpandedAttentionArgs *a);
bool expanded_on_tensor_cores(const ExpandedAttentionArgs *a);

typedef struct {
    uint32_t *mask;          // one chunk's top-k selection, a bit per query-key pair, or NULL
    float *delta;            // [T, H]: the dot product of dout and out, FlashAttention's D
    float *dk_rope_partials; // [heads per launch, keys per chunk, EXPANDED_MAX_ROPE]
} ExpandedWorkspace;

ExpandedWorkspace expanded_workspace(const ExpandedAttentionArgs *a, bool backward,
                                     Workspace *workspace);

#ifdef __cplusplus
}
#endif
