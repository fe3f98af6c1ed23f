#include "backend/ref/internal.h"

static double get_transposed(Tensor t, bool transpose, int64_t row, int64_t col) {
    return get(t, transpose ? col : row, transpose ? row : col);
}

static int64_t source_row(Tensor rows, int64_t row) {
    return tensor_present(rows) ? *index_at(rows, row, 0) : row;
}

void ref_matmul(const Backend *backend, const MatmulArgs *a, Workspace *workspace) {
    const int64_t depth = a->transpose_a ? a->a.rows : a->a.cols;
    for (int64_t item = 0; item < max_i64(a->batch, 1); item++) {
        const Tensor left = tensor_advance(a->a, item * a->a_step);
        const Tensor right = tensor_advance(a->b, item * a->b_step);
        const Tensor addend = tensor_advance(a->addend, item * a->out_step);
        const Tensor out = tensor_advance(a->out, item * a->out_step);
        for (int64_t i = 0; i < out.rows; i++) {
            for (int64_t j = 0; j < out.cols; j++) {
                double sum = get(addend, i, j);
                for (int64_t p = 0; p < depth; p++)
                    sum += get_transposed(left, a->transpose_a, i, p) *
                           get_transposed(right, a->transpose_b, p, j);
                set(out, i, j, sum);
            }
        }
    }
}

void ref_grouped_matmul(const Backend *backend, const GroupedMatmulArgs *a, Workspace *workspace) {
    const int64_t experts = a->offsets.cols - 1, rows_each = a->weights.rows / experts;
    const int32_t *offsets = index_at(a->offsets, 0, 0);
    for (int64_t e = 0; e < experts; e++) {
        const Tensor weight = tensor_rows(a->weights, e * rows_each, rows_each);
        for (int64_t i = offsets[e]; i < offsets[e + 1]; i++) {
            for (int64_t j = 0; j < a->out.cols; j++) {
                double sum = 0;
                for (int64_t p = 0; p < a->x.cols; p++)
                    sum += get(a->x, source_row(a->x_rows, i), p) *
                           get_transposed(weight, a->transpose, p, j);
                set(a->out, i, j, sum);
            }
        }
    }
}

void ref_grouped_weight_grad(const Backend *backend, const GroupedWeightGradArgs *a,
                             Workspace *workspace) {
    const int32_t *offsets = index_at(a->offsets, 0, 0);
    for (int64_t e = 0; e + 1 < a->offsets.cols; e++) {
        const Tensor grad = tensor_rows(a->grad, e * a->dy.cols, a->dy.cols);
        for (int64_t i = 0; i < grad.rows; i++) {
            for (int64_t j = 0; j < grad.cols; j++) {
                double sum = a->accumulate ? get(grad, i, j) : 0;
                for (int64_t r = offsets[e]; r < offsets[e + 1]; r++)
                    sum += get(a->dy, source_row(a->dy_rows, r), i) *
                           get(a->x, source_row(a->x_rows, r), j);
                set(grad, i, j, sum);
            }
        }
    }
}
