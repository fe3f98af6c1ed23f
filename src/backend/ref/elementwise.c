#include "backend/ref/internal.h"
#include "base/random.h"

void ref_fill(const Backend *backend, const FillArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->out.rows; i++) {
        for (int64_t j = 0; j < a->out.cols; j++) {
            if (a->value == 0)
                memset(tensor_at(a->out, i, j), 0, (size_t)dtype_size(a->out.dtype));
            else
                set(a->out, i, j, a->value);
        }
    }
}

void ref_fill_normal(const Backend *backend, const FillNormalArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->out.rows; i++) {
        for (int64_t j = 0; j < a->out.cols; j++)
            set(a->out, i, j,
                a->scale * random_normal(a->key, (uint64_t)(a->first + i * a->out.cols + j)));
    }
}

void ref_convert(const Backend *backend, const ConvertArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols; j++)
            set(a->out, i, j, get(a->x, i, j));
    }
}

void ref_reduce(const Backend *backend, const ReduceArgs *a, Workspace *workspace) {
    double *total = tensor_at(a->total, 0, 0);
    for (int64_t i = 0; i < a->x.rows; i++) {
        for (int64_t j = 0; j < a->x.cols; j++)
            *total += a->squares ? get(a->x, i, j) * get(a->x, i, j) : get(a->x, i, j);
    }
}

void ref_adamw(const Backend *backend, const AdamwArgs *a, Workspace *workspace) {
    const AdamwRule rule = a->rule;
    for (int64_t i = 0; i < a->master.rows; i++) {
        for (int64_t j = 0; j < a->master.cols; j++) {
            const double g = rule.grad_scale * get(a->grad, i, j);
            const double m = get(a->m, i, j) + rule.m_rate * (g - get(a->m, i, j));
            const double v = get(a->v, i, j) + rule.v_rate * (g * g - get(a->v, i, j));
            const double direction = m / (sqrt(v) * rule.v_correction + rule.epsilon);
            const double weight = rule.shrink * get(a->master, i, j) - rule.step_size * direction;
            set(a->m, i, j, m);
            set(a->v, i, j, v);
            set(a->master, i, j, weight);
            if (tensor_present(a->rounded))
                set(a->rounded, i, j, weight);
        }
    }
}
