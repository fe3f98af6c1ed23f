#include "base/random.h"
#include "engine/backend/ref/internal.h"

void ref_fill(const Backend *backend, const FillArgs *a, Workspace *workspace) {
    const Tensor out = a->out;
    const float value = a->value;
    for (int64_t i = 0; i < out.rows; i++) {
        if (value == 0)
            memset(tensor_at(out, i, 0), 0, (size_t)(out.cols * dtype_size(out.dtype)));
        for (int64_t j = 0; value != 0 && j < out.cols; j++)
            set(out, i, j, value);
    }
}

void ref_fill_normal(const Backend *backend, const FillNormalArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->out.rows; i++) {
        for (int64_t j = 0; j < a->out.cols; j++)
            set(a->out, i, j,
                a->scale * random_normal(
                               a->key, (uint64_t)(a->first + i * (a->out.cols + a->skipped) + j)));
    }
}

void ref_convert(const Backend *backend, const ConvertArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols; j++)
            set(a->out, i, j, get(a->x, i, j));
    }
}

void ref_copy_rows(const Backend *backend, const CopyRowsArgs *a, Workspace *workspace) {
    const size_t bytes = (size_t)(a->x.cols * dtype_size(a->x.dtype));
    for (int64_t i = 0; i < (tensor_present(a->to) ? a->x.rows : a->out.rows); i++) {
        void *to = tensor_at(a->out, tensor_present(a->to) ? *index_at(a->to, i, 0) : i, 0);
        const int64_t from = tensor_present(a->from) ? *index_at(a->from, i, 0) : i;
        if (from < 0)
            memset(to, 0, bytes);
        else
            memcpy(to, tensor_at(a->x, from, 0), bytes);
    }
}

void ref_add_parts(const Backend *backend, const AddPartsArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->out.rows; i++) {
        for (int64_t j = 0; j < a->out.cols; j++) {
            double sum = get(a->addend, i, j);
            for (int64_t row = i; row < a->parts.rows; row += a->out.rows)
                sum += get(a->parts, row, j);
            set(a->out, i, j, sum);
        }
    }
}

void ref_reduce(const Backend *backend, const ReduceArgs *a, Workspace *workspace) {
    double *total = tensor_at(a->total, 0, 0);
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols; j++)
            *total += a->squares ? get(a->x, i, j) * get(a->x, i, j) : get(a->x, i, j);
    }
}

void ref_blend(const Backend *backend, const BlendArgs *a, Workspace *workspace) {
    const double divisor =
        tensor_present(a->squares) ? sqrt(*(double *)tensor_at(a->squares, 0, 0)) + 1e-7 : 1;
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols; j++)
            set(a->out, i, j, (a->a * get(a->x, i, j) + a->b * get(a->y, i, j)) / divisor);
    }
}

void ref_column_max(const Backend *backend, const ColumnMaxArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols && *index_at(a->real, i, 0); j++)
            set(a->out, 0, j, fmax(get(a->out, 0, j), get(a->x, i, j)));
    }
}
