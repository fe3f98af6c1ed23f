// The optimizer's passes over parameters and gradients.
#include "backend/cpu/kernels/vector.h"
#include "backend/rounding.h"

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

static void blend(const void *args, int64_t first, int64_t end) {
    const BlendArgs *a = args;
    const Span out = flat_span(a->out, end), x = flat_span(a->x, end), y = flat_span(a->y, end);
    const double divisor =
        tensor_present(a->squares) ? sqrt(*(double *)tensor_at(a->squares, 0, 0)) + 1e-7 : 1;
    const float x_factor = (float)(a->a / divisor), y_factor = (float)(a->b / divisor);
    for (int64_t i = first; i < end; i += LANES)
        store(out, i,
              y.data ? load(x, i) * x_factor + load(y, i) * y_factor : load(x, i) * x_factor);
}

typedef struct {
    Span value, master;
    uint16_t *remainder;
    bool stochastic;
    uint32_t seeds[3]; // for each RoundingStream
} Weights;

INLINE Weights weights_of(const StoredWeights *w, int64_t end) {
    return (Weights){flat_span(w->value, end),
                     flat_span(w->master, end),
                     (uint16_t *)w->remainder.data,
                     w->stochastic,
                     {rounding_seed(w->key, ROUNDING_VALUE), rounding_seed(w->key, ROUNDING_M),
                      rounding_seed(w->key, ROUNDING_V)}};
}

INLINE void store_rounded(const Weights *w, RoundingStream stream, Span span, int64_t i,
                          Vec value) {
    if (!w->stochastic || span.dtype != DTYPE_BF16) {
        store(span, i, value);
        return;
    }
    VecU noise = (VecU)lane_numbers() + (w->seeds[stream] + (uint32_t)i);
    RANDOM_MIX_32(noise);
    const Vec nudged = vec_if_nan(value, vec_splat(NAN), (Vec)((VecU)value + (noise & 0xFFFF)));
    vec_narrow((uint16_t *)span.data + i, (VecU)nudged >> 16, span.length - i);
}

INLINE Vec load_weights(const Weights *w, int64_t i) {
    if (!w->remainder)
        return load(w->master.data ? w->master : w->value, i);
    const VecI low = (VecI)(vec_widen(w->remainder + i, w->value.length - i) << 16) >> 16;
    return (Vec)((VecU)load(w->value, i) + (VecU)low);
}

INLINE void store_weights(const Weights *w, int64_t i, Vec weight) {
    if (w->remainder) {
        vec_narrow((uint16_t *)w->value.data + i, ((VecU)weight + 0x8000) >> 16,
                   w->value.length - i);
        vec_narrow(w->remainder + i, (VecU)weight & 0xFFFF, w->value.length - i);
        return;
    }
    if (w->master.data)
        store(w->master, i, weight);
    store_rounded(w, ROUNDING_VALUE, w->value, i, weight);
}

static void set_weights(const void *args, int64_t first, int64_t end) {
    const SetWeightsArgs *a = args;
    const Weights w = weights_of(&a->weights, end);
    const Span x = flat_span(a->x, end);
    for (int64_t i = first; i < end; i += LANES) {
        const Vec kept = a->keep == 0 ? vec_splat(0) : load_weights(&w, i) * a->keep;
        store_weights(&w, i, x.data ? kept + load(x, i) * a->factor : kept);
    }
}

static void adamw(const void *args, int64_t first, int64_t end) {
    const AdamwArgs *a = args;
    const AdamwRule rule = a->rule;
    const Weights w = weights_of(&a->weights, end);
    const Span ms = flat_span(a->m, end), vs = flat_span(a->v, end), grad = flat_span(a->grad, end);
    for (int64_t i = first; i < end; i += LANES) {
        const Vec g = load(grad, i) * rule.grad_scale;
        Vec m = load(ms, i), v = load(vs, i);
        m += rule.m_rate * (g - m);
        v += rule.v_rate * (g * g - v);
        const Vec direction = m / (vec_sqrt(v) * rule.v_correction + rule.epsilon);
        store_rounded(&w, ROUNDING_M, ms, i, m);
        store_rounded(&w, ROUNDING_V, vs, i, v);
        store_weights(&w, i, rule.shrink * load_weights(&w, i) - rule.step_size * direction);
    }
}

const UpdateKernels KERNELS(UPDATE_KERNELS) = {
    .reduce = reduce, .blend = blend, .set_weights = set_weights, .adamw = adamw};
