#include "engine/backend/cuda/workspace/quantize.h"

#include "engine/backend/cuda/workspace/sizes.h"

enum { COUNTING_BLOCKS = 1024 }; // thread blocks that are enough to fill a GPU

QuantizeWorkspace quantize_workspace(const QuantizeArgs *a, Workspace *workspace) {
    const int64_t rows = quantized_rows(a);
    QuantizeWorkspace ws = {.groups = 1, .group_rows = rows};
    if (tensor_present(a->offsets))
        ws.groups = a->offsets.cols - 1;
    else if (a->group_rows)
        ws = (QuantizeWorkspace){rows / a->group_rows, a->group_rows};
    ws.blocks_per_group = ceil_div(ws.group_rows, PACKED_TILE) * ceil_div(a->x.cols, PACKED_TILE);
    if (tensor_present(a->statistics) && ws.groups > 0) {
        ws.blocks_per_group = min_i64(ws.blocks_per_group, ceil_div(COUNTING_BLOCKS, ws.groups));
        ws.parts = workspace_take(workspace, ws.groups * ws.blocks_per_group * MX_STATISTICS *
                                                 (int64_t)sizeof(double));
    }
    return ws;
}

void cuda_quantize_size(const Backend *backend, const QuantizeArgs *args, Workspace *workspace) {
    quantize_workspace(args, workspace);
}
