#include "engine/backend/cuda/workspace/grouped.h"

#include "engine/backend/cuda/workspace/sizes.h"

// Quantising all the weights at once would take gigabytes. This much still fills the GPU many
// times.
enum { MAX_WEIGHT_BYTES = 256 << 20, MAX_EXPERTS_AT_ONCE = 32 };

static Quantized take_quantized(Workspace *workspace, bool native, int64_t rows, int64_t strips,
                                int64_t cols) {
    if (native)
        return (Quantized){.packed = take_packed(workspace, strips * PACKED_TILE, cols)};
    return (Quantized){.rounded = take_matrix(workspace, DTYPE_BF16, rows, cols)};
}

static NativeWorkspace take_native(Workspace *workspace, Tensor out, int64_t most_rows,
                                   int64_t depth) {
    NativeWorkspace room = {take_library_workspace(workspace, most_rows, out.cols, depth, true)};
    if (!suits_packed(out, 0))
        room.sums = take_matrix(workspace, DTYPE_F32, most_rows, round_up(out.cols, PACKED_COLS));
    return room;
}

static Fused find_fused(const GroupedMatmulArgs *a) {
    if (a->x.dtype != DTYPE_BF16 || a->weights.dtype != DTYPE_BF16 || a->out.dtype != DTYPE_BF16 ||
        a->accumulate)
        return FUSED_NOTHING;
    if (tensor_present(a->gating.backward.dy))
        return a->transpose ? FUSED_NOTHING : FUSED_BACKWARD;
    return a->transpose && tensor_present(a->gating.after.out) ? FUSED_AFTER : FUSED_NOTHING;
}

GroupedWorkspace grouped_workspace(const Backend *backend, const GroupedMatmulArgs *a,
                                   Workspace *workspace) {
    const bool native = a->mxfp8 && gpu_family(backend)->native_mxfp8;
    GroupedWorkspace room = {.fused = native ? FUSED_NOTHING : find_fused(a)};
    if (room.fused == FUSED_BACKWARD && tensor_present(a->gating.backward.scale))
        room.dscale_parts = take_matrix(workspace, DTYPE_F32, a->out.rows,
                                        ceil_div(a->out.cols, GROUPED_TILE_COLS));
    if (!a->mxfp8)
        return room;

    const int64_t experts = a->offsets.cols - 1, rows_each = a->weights.rows / experts,
                  bytes_each = max_i64(rows_each * a->weights.cols * (native ? 1 : 2), 1),
                  most = min_i64(max_i64(MAX_WEIGHT_BYTES / bytes_each, 1), MAX_EXPERTS_AT_ONCE),
                  at_once = ceil_div(experts, ceil_div(experts, most));
    room.experts_at_once = at_once;
    room.weights = take_quantized(workspace, native, at_once * rows_each,
                                  at_once * ceil_div(rows_each, PACKED_TILE), a->weights.cols);
    room.x = take_quantized(workspace, native, a->x.rows,
                            first_strip(a->out.rows, experts, PACKED_TILE), a->x.cols);
    if (native)
        room.native = take_native(workspace, a->out, a->out.rows, a->x.cols);
    return room;
}

WeightGradWorkspace weight_grad_workspace(const Backend *backend, const GroupedWeightGradArgs *a,
                                          Workspace *workspace) {
    const bool native = gpu_family(backend)->native_mxfp8;
    const int64_t rows = weight_grad_rows(a),
                  strips = first_strip(rows, a->offsets.cols - 1, PACKED_TILE);
    WeightGradWorkspace room = {take_quantized(workspace, native, rows, strips, a->dy.cols)};
    room.x = take_quantized(workspace, native, rows, strips, a->x.cols);
    if (native)
        room.native = take_native(workspace, a->grad, a->dy.cols, rows);
    return room;
}

void cuda_grouped_matmul_size(const Backend *backend, const GroupedMatmulArgs *args,
                              Workspace *workspace) {
    grouped_workspace(backend, args, workspace);
}

void cuda_grouped_weight_grad_size(const Backend *backend, const GroupedWeightGradArgs *args,
                                   Workspace *workspace) {
    if (args->mxfp8)
        weight_grad_workspace(backend, args, workspace);
}
