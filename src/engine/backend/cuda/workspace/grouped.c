#include "engine/backend/cuda/workspace/grouped.h"

#include "engine/backend/cuda/workspace/sizes.h"

// Quantizing all experts' weights at once would take gigabytes. This much still gives many waves.
enum { MAX_WEIGHT_BYTES = 256 << 20, MAX_EXPERTS_AT_ONCE = 32 };

static QuantizedOperand take_quantized(Workspace *workspace, bool native, int64_t rows,
                                       int64_t row_tiles, int64_t cols) {
    if (native)
        return (QuantizedOperand){.packed = take_packed(workspace, row_tiles * PACKED_TILE, cols)};
    return (QuantizedOperand){.rounded = take_matrix(workspace, DTYPE_BF16, rows, cols)};
}

static NativeWorkspace take_native(Workspace *workspace, Tensor out, int64_t max_rows,
                                   int64_t depth) {
    NativeWorkspace ws = {take_cublas_workspace(workspace, max_rows, out.cols, depth, true)};
    if (!is_fp8_gemm_aligned(out, 0))
        ws.sums = take_matrix(workspace, DTYPE_F32, max_rows, round_up(out.cols, PACKED_COLS));
    return ws;
}

static GroupedEpilogue choose_epilogue(const GroupedMatmulArgs *a) {
    if (a->x.dtype != DTYPE_BF16 || a->weights.dtype != DTYPE_BF16 || a->out.dtype != DTYPE_BF16 ||
        a->accumulate)
        return EPILOGUE_NONE;
    if (tensor_present(a->gating.backward.dy))
        return a->transpose ? EPILOGUE_NONE : EPILOGUE_DSWIGLU;
    return a->transpose && tensor_present(a->gating.after.out) ? EPILOGUE_SWIGLU : EPILOGUE_NONE;
}

GroupedWorkspace grouped_workspace(const Backend *backend, const GroupedMatmulArgs *a,
                                   Workspace *workspace) {
    const bool native = a->mxfp8 && gpu_family(backend)->native_mxfp8;
    GroupedWorkspace ws = {.epilogue = native ? EPILOGUE_NONE : choose_epilogue(a)};
    if (ws.epilogue == EPILOGUE_DSWIGLU && tensor_present(a->gating.backward.scale))
        ws.dscale_parts = take_matrix(workspace, DTYPE_F32, a->out.rows,
                                      ceil_div(a->out.cols, GROUPED_TILE_COLS));
    if (!a->mxfp8)
        return ws;

    const int64_t experts = a->offsets.cols - 1, group_rows = a->weights.rows / experts,
                  bytes_each = max_i64(group_rows * a->weights.cols * (native ? 1 : 2), 1),
                  limit = min_i64(max_i64(MAX_WEIGHT_BYTES / bytes_each, 1), MAX_EXPERTS_AT_ONCE),
                  at_once = ceil_div(experts, ceil_div(experts, limit));
    ws.experts_at_once = at_once;
    ws.weights = take_quantized(workspace, native, at_once * group_rows,
                                at_once * ceil_div(group_rows, PACKED_TILE), a->weights.cols);
    ws.x = take_quantized(workspace, native, a->x.rows,
                          first_row_tile(a->out.rows, experts, PACKED_TILE), a->x.cols);
    if (native)
        ws.native = take_native(workspace, a->out, a->out.rows, a->x.cols);
    return ws;
}

WeightGradWorkspace weight_grad_workspace(const Backend *backend, const GroupedWeightGradArgs *a,
                                          Workspace *workspace) {
    const bool native = gpu_family(backend)->native_mxfp8;
    const int64_t rows = weight_grad_rows(a),
                  row_tiles = first_row_tile(rows, a->offsets.cols - 1, PACKED_TILE);
    WeightGradWorkspace ws = {take_quantized(workspace, native, rows, row_tiles, a->dy.cols)};
    ws.x = take_quantized(workspace, native, rows, row_tiles, a->x.cols);
    if (native)
        ws.native = take_native(workspace, a->grad, a->dy.cols, rows);
    return ws;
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
