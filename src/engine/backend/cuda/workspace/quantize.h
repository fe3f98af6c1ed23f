// ---- The quantize op, which divides its tiles among thread blocks
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int64_t groups, group_rows; // with offsets, `group_rows` is an upper bound
    int64_t blocks_per_group;
    double *parts; // [blocks, MX_STATISTICS]: partial sums, if statistics are wanted
} QuantizeWorkspace;

QuantizeWorkspace quantize_workspace(const QuantizeArgs *args, Workspace *workspace);

#ifdef __cplusplus
}
#endif
