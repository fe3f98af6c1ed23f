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
} RouteRoom;

typedef struct {
    ChoiceCounts counts;
    float *losses; // [T]
} BalanceRoom;

RouteRoom route_room(const RouteArgs *a, Workspace *workspace);
BalanceRoom balance_room(const BalanceLossArgs *a, Workspace *workspace);
ChoiceCounts sort_room(const SortChoicesArgs *a, Workspace *workspace);

#ifdef __cplusplus
}
#endif
