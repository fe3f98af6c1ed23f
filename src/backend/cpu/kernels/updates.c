// The optimizer's passes over parameters and gradients.
#include "backend/cpu/kernels/vector.h"

static double reduce(const ReduceArgs *a, int64_t first, int64_t end) {
    enum { BLOCK = 64 * LANES }; // short FP32 sums, joined in double precision
    const Span x = flat_span(a->x, end);
    const bool squares = a->squares;
    double total = 0;
    for (int64_t block = first; block < end; block += BLOCK) {
        Vec sum = vec_splat(0);
        for (int64_t i = block; i < min_i64(block + BLOCK, end); i += LANES) {
            const Vec value = load(x, i);
            sum += squares ? value * value : value;
        }
        total += vec_sum(sum);
    }
    return total;
}

static void adamw(const void *args, int64_t first, int64_t end) {
    const AdamwArgs *a = args;
    const AdamwRule rule = a->rule;
    const Span master = flat_span(a->master, end), rounded = flat_span(a->rounded, end);
    const Span ms = flat_span(a->m, end), vs = flat_span(a->v, end), grad = flat_span(a->grad, end);
    for (int64_t i = first; i < end; i += LANES) {
        const Vec g = load(grad, i) * rule.grad_scale;
        Vec m = load(ms, i), v = load(vs, i);
        m += rule.m_rate * (g - m);
        v += rule.v_rate * (g * g - v);
        const Vec direction = m / (vec_sqrt(v) * rule.v_correction + rule.epsilon);
        const Vec weight = rule.shrink * load(master, i) - rule.step_size * direction;
        store(ms, i, m);
        store(vs, i, v);
        store(master, i, weight);
        if (rounded.data)
            store(rounded, i, weight);
    }
}

const UpdateKernels KERNELS(UPDATE_KERNELS) = {.reduce = reduce, .adamw = adamw};
