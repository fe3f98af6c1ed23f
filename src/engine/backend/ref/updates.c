#include "engine/backend/ref/internal.h"
#include "engine/backend/rounding.h"

static void set_rounded(const StoredWeights *w, RoundingStream stream, Tensor t, int64_t i,
                        int64_t j, double value) {
    if (w->stochastic && t.dtype == DTYPE_BF16 && !isnan(value)) {
        uint32_t noise = rounding_seed(w->key, stream) + (uint32_t)(i * t.cols + j);
        RANDOM_MIX_32(noise);
        value = f32_from_bits((f32_bits((float)value) + (noise & 0xFFFF)) & 0xFFFF0000);
    }
    set(t, i, j, value);
}

static double get_weight(const StoredWeights *w, int64_t i, int64_t j) {
    if (!tensor_present(w->remainder))
        return get(tensor_present(w->master) ? w->master : w->value, i, j);
    const uint32_t high = *(uint16_t *)tensor_at(w->value, i, j);
    const int32_t low = *(int16_t *)tensor_at(w->remainder, i, j);
    return f32_from_bits((high << 16) + (uint32_t)low);
}

static void set_weight(const StoredWeights *w, int64_t i, int64_t j, double weight) {
    if (tensor_present(w->remainder)) {
        const uint32_t bits = f32_bits((float)weight);
        *(uint16_t *)tensor_at(w->value, i, j) = (uint16_t)((bits + 0x8000) >> 16);
        *(uint16_t *)tensor_at(w->remainder, i, j) = (uint16_t)bits;
        return;
    }
    if (tensor_present(w->master))
        set(w->master, i, j, weight);
    set_rounded(w, ROUNDING_VALUE, w->value, i, j, weight);
}

void ref_set_weights(const Backend *backend, const SetWeightsArgs *a, Workspace *workspace) {
    for (int64_t i = 0; i < a->weights.value.rows; i++) {
        for (int64_t j = 0; j < a->weights.value.cols; j++) {
            const double kept = a->keep == 0 ? 0 : a->keep * get_weight(&a->weights, i, j);
            const double added = a->factor * get(a->x, i, j);
            set_weight(&a->weights, i, j,
                       a->factor == 0 ? kept
                       : a->keep == 0 ? added
                                      : kept + added);
        }
    }
}

void ref_adamw(const Backend *backend, const AdamwArgs *a, Workspace *workspace) {
    const AdamwRule rule = a->rule;
    for (int64_t i = 0; i < a->grad.rows; i++) {
        for (int64_t j = 0; j < a->grad.cols; j++) {
            const double g = rule.grad_scale * get(a->grad, i, j);
            const double m = get(a->m, i, j) + rule.m_rate * (g - get(a->m, i, j));
            const double v = get(a->v, i, j) + rule.v_rate * (g * g - get(a->v, i, j));
            const double direction = m / (sqrt(v) * rule.v_correction + rule.epsilon);
            set_rounded(&a->weights, ROUNDING_M, a->m, i, j, m);
            set_rounded(&a->weights, ROUNDING_V, a->v, i, j, v);
            const double kept = rule.shrink * get_weight(&a->weights, i, j);
            set_weight(&a->weights, i, j,
                       rule.step_size == 0 ? kept : kept - rule.step_size * direction);
        }
    }
}
