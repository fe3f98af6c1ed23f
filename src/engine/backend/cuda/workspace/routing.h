// The workspace of the ops that count tokens' choices of experts.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

#include "engine/backend/backend.h"

// Choices are counted by bucket, in chunks of whole rows.
typedef struct {
    int32_t *before; // [buckets, chunks + 1]: how many there are in all earlier chunks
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
