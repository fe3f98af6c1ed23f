// How quantize shares its tiles among blocks, and where each block leaves its statistics.
#pragma once

#include "engine/backend/cuda/workspace/library.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    int64_t groups, group_rows; // the most rows, if there are offsets
    int64_t blocks_per_group;
    double *parts; // [blocks, MX_STATISTICS], with statistics
} QuantizeWorkspace;

QuantizeWorkspace quantize_workspace(const QuantizeArgs *args, Workspace *workspace);

#ifdef __cplusplus
}
#endif
