// Dense products: factors are staged as room/matmul.h decides, and the library multiplies them.
#include "engine/backend/cuda/workspace/matmul.h"

#include "engine/backend/cuda/library.h"
#include "engine/backend/cuda/staging.h"

// The least slices come first, so that they are summed before the others can drown them.
enum { ALONE = 0x012, PAIRED_LEFT = 0x001012, PAIRED_RIGHT = 0x010210 };

typedef struct {
    Tensor values;
    bool down; // the depth runs down its columns
} Factor;

static Factor lanes_of(Factor f, int64_t first, int64_t count) {
    return (Factor){(f.down ? tensor_cols : tensor_rows)(f.values, first, count), f.down};
}

static Factor slice_of(Factor f, int number, int64_t depth) {
    return (Factor){
        (f.down ? tensor_rows : tensor_cols)(f.values, number * slice_depth(depth), depth), f.down};
}

// Returns what the library is to read, unless that is the room's packed factor.
static Factor stage(const FactorWorkspace *room, Factor f, uint32_t paired_order) {
    const int64_t lanes = f.down ? f.values.cols : f.values.rows;
    Factor staged = f;
    if (room->staging == STAGED_PACKED) {
        stage_packed(room->packed, f.values, f.down);
    } else if (room->staging == STAGED_ROUNDED) {
        staged = lanes_of((Factor){room->copy}, 0, lanes);
        stage_rounded(staged.values, f.values, f.down);
    } else if (room->staging == STAGED_SLICED) {
        staged = lanes_of((Factor){room->copy, f.down}, 0, lanes);
        stage_slices(staged.values, f.values, f.down, room->slices,
                     room->slices == SLICES ? ALONE : paired_order);
    }
    return staged;
}

typedef struct {
    const Backend *backend;
    MatmulWorkspace room;
    int64_t depth;
} Job;

// Of staged factors, with an addend of out's type.
static void multiply(const Job *job, Tensor out, Factor a, Factor b, Tensor addend) {
    const MatmulWorkspace *room = &job->room;
    if (room->a.staging == STAGED_PACKED) {
        library_multiply_packed(job->backend, out, room->a.packed, room->b.packed, addend,
                                room->library);
        return;
    }
    const bool slices_a = room->a.slices == SLICES, slices_b = room->b.slices == SLICES;
    for (int i = 0; i < (slices_a || slices_b ? SLICES : 1); i++)
        library_multiply(job->backend,
                         &(MatmulArgs){.out = out,
                                       .a = (slices_a ? slice_of(a, i, job->depth) : a).values,
                                       .b = (slices_b ? slice_of(b, i, job->depth) : b).values,
                                       .addend = i ? out : addend,
                                       .transpose_a = a.down,
                                       .transpose_b = !b.down},
                         room->library);
}

static void multiply_panel(const Job *job, Tensor out, Factor a, Factor b, Tensor addend) {
    const Tensor none = {0};
    if (job->room.sums.rows) {
        const Tensor sums = tensor_rows(job->room.sums, 0, out.rows);
        const bool packed = job->room.a.staging == STAGED_PACKED;
        multiply(job, tensor_cols(sums, 0, round_up(out.cols, packed ? PACKED_COLS : 1)), a, b,
                 none);
        add_sums(out, sums, addend);
    } else if (tensor_present(addend) && addend.dtype != out.dtype) {
        add_sums(out, none, addend); // which widens it
        multiply(job, out, a, b, out);
    } else {
        multiply(job, out, a, b, addend);
    }
}

// One of the two loops has a single turn, so each factor is staged once.
static void multiply_item(const Job *job, Tensor out, Factor a, Factor b, Tensor addend) {
    const MatmulWorkspace *room = &job->room;
    Factor right = b;
    for (int64_t row = 0; row < out.rows; row += room->rows) {
        const int64_t rows = min_i64(room->rows, out.rows - row);
        const Factor left = stage(&room->a, lanes_of(a, row, rows), PAIRED_LEFT);
        for (int64_t col = 0; col < out.cols; col += room->cols) {
            const int64_t cols = min_i64(room->cols, out.cols - col);
            if (row == 0)
                right = stage(&room->b, lanes_of(b, col, cols), PAIRED_RIGHT);
            multiply_panel(job, tensor_cols(tensor_rows(out, row, rows), col, cols), left, right,
                           tensor_cols(tensor_rows(addend, row, rows), col, cols));
        }
    }
}

void cuda_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    const Job job = {backend, matmul_workspace(backend, a, workspace), matmul_depth(a)};
    if (job.room.direct) {
        library_multiply(backend, a, job.room.library);
        return;
    }
    for (int64_t item = 0; item < max_i64(a->batch, 1); item++) {
        const Tensor out = tensor_advance(a->out, item * a->out_step),
                     addend = tensor_advance(a->addend, item * a->out_step);
        if (job.depth == 0)
            add_sums(out, (Tensor){0}, addend);
        else
            multiply_item(
                &job, out, (Factor){tensor_advance(a->a, item * a->a_step), a->transpose_a},
                (Factor){tensor_advance(a->b, item * a->b_step), !a->transpose_b}, addend);
    }
}
