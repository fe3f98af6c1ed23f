#include "engine/backend/cuda/workspace/matmul.h"

#include "engine/backend/cuda/workspace/sizes.h"

enum { MAX_PANEL_LANES = 16384 };

static void take_factor(Workspace *workspace, FactorWorkspace *f, int64_t lanes, int64_t depth,
                        bool down) {
    const int64_t deep = f->slices * slice_depth(depth);
    if (f->staging == STAGED_PACKED)
        f->packed = take_packed(workspace, lanes, depth);
    else if (f->staging == STAGED_ROUNDED)
        f->copy = take_matrix(workspace, DTYPE_BF16, lanes, depth);
    else if (f->staging == STAGED_SLICED)
        f->copy = take_matrix(workspace, DTYPE_BF16, down ? deep : lanes, down ? lanes : deep);
}

static FactorWorkspace unpacked_staging(Tensor factor, bool mxfp8, Tensor other, Tensor out) {
    if (mxfp8)
        return (FactorWorkspace){STAGED_ROUNDED};
    if (factor.dtype == DTYPE_BF16 || (other.dtype == DTYPE_F32 && out.dtype == DTYPE_F32))
        return (FactorWorkspace){STAGED_NOT};
    return (FactorWorkspace){STAGED_SLICED,
                             .slices = other.dtype == DTYPE_BF16 ? SLICES : SLICE_PAIRS};
}

// BF16 must be rounded once, when the whole sum is there.
static bool needs_sums(const MatmulArgs *a, const MatmulWorkspace *room) {
    const int64_t step = a->batch > 1 ? a->out_step : 0;
    if (room->a.staging == STAGED_PACKED &&
        !(suits_packed(a->out, step) && suits_packed(a->addend, step)))
        return true;
    return a->out.dtype == DTYPE_BF16 &&
           (a->a.dtype != a->b.dtype ||
            (tensor_present(a->addend) && a->addend.dtype == DTYPE_F32));
}

static int64_t panel_lanes(int64_t lanes) {
    const int64_t panels = max_i64(ceil_div(lanes, MAX_PANEL_LANES), 1);
    return min_i64(round_up(ceil_div(lanes, panels), 256), lanes);
}

MatmulWorkspace matmul_workspace(const Backend *backend, const MatmulArgs *a,
                                 Workspace *workspace) {
    const int64_t depth = matmul_depth(a);
    const bool packed =
        gpu_family(backend)->native_mxfp8 && a->mxfp8.a && (a->mxfp8.b || a->b_decoded);
    MatmulWorkspace room = {
        .rows = a->out.rows, .cols = a->out.cols, .a = {STAGED_PACKED}, .b = {STAGED_PACKED}};
    if (!packed) {
        room.a = unpacked_staging(a->a, a->mxfp8.a, a->b, a->out);
        room.b = unpacked_staging(a->b, a->mxfp8.b, a->a, a->out);
    }
    room.direct = room.a.staging == STAGED_NOT && room.b.staging == STAGED_NOT && depth > 0 &&
                  (!tensor_present(a->addend) || a->addend.dtype == a->out.dtype) &&
                  a->a_step >= 0 && a->b_step >= 0 && a->out_step >= 0;
    if (!room.direct) {
        int64_t *longer = room.rows >= room.cols ? &room.rows : &room.cols;
        *longer = panel_lanes(*longer);
        take_factor(workspace, &room.a, room.rows, depth, a->transpose_a);
        take_factor(workspace, &room.b, room.cols, depth, !a->transpose_b);
        if (needs_sums(a, &room))
            room.sums =
                take_matrix(workspace, DTYPE_F32, room.rows, round_up(room.cols, PACKED_COLS));
    }
    room.library = take_library_workspace(
        workspace, room.rows * (room.direct ? max_i64(a->batch, 1) : 1), room.cols, depth, packed);
    return room;
}

void cuda_matmul_size(const Backend *backend, const MatmulArgs *args, Workspace *workspace) {
    matmul_workspace(backend, args, workspace);
}
