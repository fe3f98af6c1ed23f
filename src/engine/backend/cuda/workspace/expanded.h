// How expanded attention is cut up, and its workspace.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/cuda/cuda.h"

enum {
    EXPANDED_TILE = 64,          // keys, and the backward pass's queries
    EXPANDED_FORWARD_TILE = 128, // queries
    EXPANDED_CHUNK = 8192,       // tokens whose tiles one launch holds, if it needs workspace
    EXPANDED_HEADS_AT_ONCE = 16, // in a launch for the keys' gradients
    EXPANDED_MAX_NOPE = 192,     // these three are of the kernels for tensor cores
    EXPANDED_MAX_ROPE = 64,
    EXPANDED_MAX_VALUE = 256,
};

typedef struct {
    int heads, nope, rope, value;
} HeadWidths;

HeadWidths expanded_widths(const ExpandedAttentionArgs *a);
bool expanded_on_tensor_cores(const ExpandedAttentionArgs *a);

typedef struct {
    uint32_t *mask;          // a band's selection, a bit for each pair; NULL if there is none
    float *delta;            // [T, H]: dout . out
    float *dk_rope_partials; // [heads at once, a band's keys, widest shared]: each head's gradient
} ExpandedWorkspace;

ExpandedWorkspace expanded_workspace(const ExpandedAttentionArgs *a, bool backward,
                                     Workspace *workspace);

#ifdef __cplusplus
}
#endif
