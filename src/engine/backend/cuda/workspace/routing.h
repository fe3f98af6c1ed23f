// ---- MoE routing, which counts the tokens' choices of experts
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

// A histogram of the choices for each chunk of rows. A bucket is an expert, or a range of experts.
typedef struct {
    int32_t *before; // [buckets, chunks + 1]: the exclusive prefix sum over chunks
    int32_t buckets, chunks, chunk_rows;
} ChoiceCounts;

typedef struct {
    ChoiceCounts counts;
    float *weights; // [T, K]
} RouteWorkspace;

typedef struct {
    ChoiceCounts counts;
    float *losses; // [T]
} BalanceWorkspace;

RouteWorkspace route_workspace(const RouteArgs *a, Workspace *workspace);
BalanceWorkspace balance_workspace(const BalanceLossArgs *a, Workspace *workspace);
ChoiceCounts sort_workspace(const SortChoicesArgs *a, Workspace *workspace);

#ifdef __cplusplus
}
#endif
