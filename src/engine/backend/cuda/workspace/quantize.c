#include "engine/backend/cuda/workspace/quantize.h"

#include "engine/backend/cuda/workspace/sizes.h"

enum { COUNTING_BLOCKS = 1024 }; // enough to fill a GPU

QuantizeWorkspace quantize_workspace(const QuantizeArgs *a, Workspace *workspace) {
    const int64_t rows = quantized_rows(a);
    QuantizeWorkspace room = {.groups = 1, .group_rows = rows};
    if (tensor_present(a->offsets))
        room.groups = a->offsets.cols - 1;
    else if (a->group_rows)
        room = (QuantizeWorkspace){rows / a->group_rows, a->group_rows};
    room.blocks_per_group =
        ceil_div(room.group_rows, PACKED_TILE) * ceil_div(a->x.cols, PACKED_TILE);
    if (tensor_present(a->statistics) && room.groups > 0) {
        room.blocks_per_group =
            min_i64(room.blocks_per_group, ceil_div(COUNTING_BLOCKS, room.groups));
        room.parts = workspace_take(workspace, room.groups * room.blocks_per_group * MX_STATISTICS *
                                                   (int64_t)sizeof(double));
    }
    return room;
}

void cuda_quantize_size(const Backend *backend, const QuantizeArgs *args, Workspace *workspace) {
    quantize_workspace(args, workspace);
}
