#include "engine/backend/cuda/workspace/matmul.h"

#include "engine/backend/cuda/workspace/sizes.h"

enum { MAX_PANEL_SIZE = 16384 };

static void take_operand(Workspace *workspace, OperandWorkspace *f, int64_t outer, int64_t depth,
                         bool colwise) {
    const int64_t sliced_depth = f->slices * slice_depth(depth);
    if (f->format == FORMAT_PACKED)
        f->packed = take_packed(workspace, outer, depth);
    else if (f->format == FORMAT_ROUNDED)
        f->copy = take_matrix(workspace, DTYPE_BF16, outer, depth);
    else if (f->format == FORMAT_SLICED)
        f->copy = take_matrix(workspace, DTYPE_BF16, colwise ? sliced_depth : outer,
                              colwise ? outer : sliced_depth);
}

static OperandWorkspace unpacked_format(Tensor operand, bool mxfp8, Tensor other, Tensor out) {
    if (mxfp8)
        return (OperandWorkspace){FORMAT_ROUNDED};
    if (operand.dtype == DTYPE_BF16 || (other.dtype == DTYPE_F32 && out.dtype == DTYPE_F32))
        return (OperandWorkspace){FORMAT_AS_IS};
    return (OperandWorkspace){FORMAT_SLICED,
                              .slices = other.dtype == DTYPE_BF16 ? SLICES : SLICE_PAIRS};
}

// Returns whether to accumulate in an F32 buffer. A BF16 output must be rounded only once.
static bool needs_sums(const MatmulArgs *a, const MatmulWorkspace *ws) {
    const int64_t step = a->batch > 1 ? a->out_step : 0;
    if (ws->a.format == FORMAT_PACKED &&
        !(is_fp8_gemm_aligned(a->out, step) && is_fp8_gemm_aligned(a->addend, step)))
        return true;
    return a->out.dtype == DTYPE_BF16 &&
           (a->a.dtype != a->b.dtype ||
            (tensor_present(a->addend) && a->addend.dtype == DTYPE_F32));
}

static int64_t panel_size(int64_t outer) {
    const int64_t panels = max_i64(ceil_div(outer, MAX_PANEL_SIZE), 1);
    return min_i64(round_up(ceil_div(outer, panels), 256), outer);
}

MatmulWorkspace matmul_workspace(const Backend *backend, const MatmulArgs *a,
                                 Workspace *workspace) {
    const int64_t depth = matmul_depth(a);
    const bool packed =
        gpu_family(backend)->native_mxfp8 && a->mxfp8.a && (a->mxfp8.b || a->b_decoded);
    MatmulWorkspace ws = {
        .rows = a->out.rows, .cols = a->out.cols, .a = {FORMAT_PACKED}, .b = {FORMAT_PACKED}};
    if (!packed) {
        ws.a = unpacked_format(a->a, a->mxfp8.a, a->b, a->out);
        ws.b = unpacked_format(a->b, a->mxfp8.b, a->a, a->out);
    }
    ws.direct = ws.a.format == FORMAT_AS_IS && ws.b.format == FORMAT_AS_IS && depth > 0 &&
                (!tensor_present(a->addend) || a->addend.dtype == a->out.dtype) && a->a_step >= 0 &&
                a->b_step >= 0 && a->out_step >= 0;
    if (!ws.direct) {
        int64_t *longer = ws.rows >= ws.cols ? &ws.rows : &ws.cols;
        *longer = panel_size(*longer);
        take_operand(workspace, &ws.a, ws.rows, depth, a->transpose_a);
        take_operand(workspace, &ws.b, ws.cols, depth, !a->transpose_b);
        if (needs_sums(a, &ws))
            ws.sums = take_matrix(workspace, DTYPE_F32, ws.rows, round_up(ws.cols, PACKED_COLS));
    }
    ws.cublas = take_cublas_workspace(workspace, ws.rows * (ws.direct ? max_i64(a->batch, 1) : 1),
                                      ws.cols, depth, packed);
    return ws;
}

void cuda_matmul_size(const Backend *backend, const MatmulArgs *args, Workspace *workspace) {
    matmul_workspace(backend, args, workspace);
}
