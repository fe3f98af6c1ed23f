#include "engine/backend/gating.h"
#include "engine/backend/ref/internal.h"

// Some of a tensor's rows, as one side of a product. A lane is a row of the left factor or a column
// of the right one.
typedef struct {
    Tensor values;
    Tensor rows; // optional index
    int64_t first_row;
    bool k_major, mxfp8;
} RefOperand;

static void read_vector(float *to, const RefOperand *f, int64_t index, int64_t depth) {
    for (int64_t p = 0; p < depth; p++) {
        const int64_t row = f->first_row + (f->k_major ? index : p);
        to[p] = (float)get(f->values, tensor_present(f->rows) ? *index_at(f->rows, row, 0) : row,
                           f->k_major ? p : index);
    }
    for (int64_t p = 0; f->mxfp8 && p < depth; p += MX_BLOCK)
        round_to_mxfp8(to + p, min_i64(MX_BLOCK, depth - p));
}

// For every lane of the right factor, and one of the left.
static float *take_vectors(Workspace *workspace, int64_t cols, int64_t depth) {
    return workspace_take(workspace, (cols + 1) * depth * (int64_t)sizeof(float));
}

static void multiply(Tensor out, Tensor addend, RefOperand a, RefOperand b, int64_t depth,
                     Workspace workspace) {
    float *right = take_vectors(&workspace, out.cols, depth), *left = right + out.cols * depth;
    for (int64_t j = 0; j < out.cols; j++)
        read_vector(right + j * depth, &b, j, depth);
    for (int64_t i = 0; i < out.rows; i++) {
        read_vector(left, &a, i, depth);
        for (int64_t j = 0; j < out.cols; j++) {
            double sum = get(addend, i, j);
            for (int64_t p = 0; p < depth; p++)
                sum += (double)left[p] * right[j * depth + p];
            set(out, i, j, sum);
        }
    }
}

void ref_matmul_size(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    take_vectors(workspace, a->out.cols, a->transpose_a ? a->a.rows : a->a.cols);
}

void ref_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    for (int64_t item = 0; item < max_i64(a->batch, 1); item++)
        multiply(tensor_advance(a->out, item * a->out_step),
                 tensor_advance(a->addend, item * a->out_step),
                 (RefOperand){
                     tensor_advance(a->a, item * a->a_step), {0}, 0, !a->transpose_a, a->mxfp8.a},
                 (RefOperand){
                     tensor_advance(a->b, item * a->b_step), {0}, 0, a->transpose_b, a->mxfp8.b},
                 a->transpose_a ? a->a.rows : a->a.cols, *workspace);
}

void ref_grouped_matmul_size(const Backend *backend, const GroupedMatmulArgs *a,
                             Workspace *workspace) {
    take_vectors(workspace, a->out.cols, a->x.cols);
}

void ref_grouped_matmul(const Backend *backend, const GroupedMatmulArgs *a, Workspace *workspace) {
    const int64_t experts = a->offsets.cols - 1, rows_each = a->weights.rows / experts;
    const int32_t *offsets = index_at(a->offsets, 0, 0);
    gate_before(backend, &a->gating);
    for (int64_t e = 0; e < experts; e++) {
        const Tensor out = tensor_rows(a->out, offsets[e], offsets[e + 1] - offsets[e]);
        multiply(out, a->accumulate ? out : (Tensor){0},
                 (RefOperand){a->x, a->x_rows, offsets[e], true, a->mxfp8},
                 (RefOperand){a->weights, {0}, e * rows_each, a->transpose, a->mxfp8}, a->x.cols,
                 *workspace);
    }
    gate_after(backend, &a->gating);
}

void ref_grouped_weight_grad_size(const Backend *backend, const GroupedWeightGradArgs *a,
                                  Workspace *workspace) {
    take_vectors(workspace, a->x.cols, tensor_present(a->x_rows) ? a->x_rows.rows : a->x.rows);
}

void ref_grouped_weight_grad(const Backend *backend, const GroupedWeightGradArgs *a,
                             Workspace *workspace) {
    const int32_t *offsets = index_at(a->offsets, 0, 0);
    for (int64_t e = 0; e + 1 < a->offsets.cols; e++) {
        const Tensor grad = tensor_rows(a->grad, e * a->dy.cols, a->dy.cols);
        multiply(grad, a->accumulate ? grad : (Tensor){0},
                 (RefOperand){a->dy, a->dy_rows, offsets[e], false, a->mxfp8},
                 (RefOperand){a->x, a->x_rows, offsets[e], false, a->mxfp8},
                 offsets[e + 1] - offsets[e], *workspace);
    }
}
