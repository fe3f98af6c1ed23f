// What attention and the indexer do between their matrix products.
#include "backend/cpu/kernels/vector.h"

static float softmax(void *probabilities, Dtype dtype, float *logits, int64_t count, float scale,
                     float *largest_logit) {
    const Span x = f32_span(logits, count);
    const float largest = span_largest(x);
    if (largest_logit)
        *largest_logit = largest * scale;
    Vec sums = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec exponential = vec_pad(vec_exp((load(x, i) - largest) * scale), count - i, 0);
        store(x, i, exponential);
        sums += exponential;
    }
    const float sum = vec_sum(sums);
    span_scale((Span){probabilities, dtype, count}, x, 1 / sum);
    return largest * scale + logf(sum);
}

static void softmax_backward(void *dlogits, void *probabilities, Dtype dtype, float *logits,
                             const float *dprobabilities, int64_t count, float scale,
                             float logsumexp) {
    const Span x = f32_span(logits, count), dp = f32_span(dprobabilities, count);
    Vec sums = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec p = vec_exp(vec_fma(load(x, i), vec_splat(scale), vec_splat(-logsumexp)));
        store(x, i, p);
        sums = vec_fma(p, load(dp, i), sums);
    }
    const float mean = vec_sum(sums);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec p = load(x, i);
        store((Span){probabilities, dtype, count}, i, p);
        store((Span){dlogits, dtype, count}, i, p * scale * (load(dp, i) - mean));
    }
}

static void index_scores(float *scores, const float *dots, int64_t stride, const float *weights,
                         int64_t heads, int64_t count) {
    for (int64_t s = 0; s < count; s += LANES) {
        Vec sum = vec_splat(0);
        for (int64_t j = 0; j < heads; j++) {
            const Vec dot = load_f32(dots + j * stride + s, count - s);
            sum = vec_fma(vec_max(vec_splat(0), dot), vec_splat(weights[j]), sum);
        }
        store_f32(scores + s, sum, count - s);
    }
}

static void add_probabilities(float *target, const float *logits, int64_t count, float scale,
                              float logsumexp, float weight) {
    const Span x = f32_span(logits, count), sum = f32_span(target, count);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec p = vec_exp(vec_fma(load(x, i), vec_splat(scale), vec_splat(-logsumexp)));
        store(sum, i, vec_fma(p, vec_splat(weight), load(sum, i)));
    }
}

static float divergence(float *scores, const float *target, int64_t count, float scale,
                        float factor) {
    const Span x = f32_span(scores, count), ps = f32_span(target, count);
    const float largest = span_largest(x);
    Vec sums = vec_splat(0), losses = sums;
    for (int64_t i = 0; i < count; i += LANES)
        sums += vec_pad(vec_exp((load(x, i) - largest) * scale), count - i, 0);
    const float log_sum = logf(vec_sum(sums));
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec log_q = (load(x, i) - largest) * scale - log_sum, p = load(ps, i);
        losses = vec_fma(p, vec_log(vec_max(vec_splat(1e-10F), p)) - log_q, losses);
        store(x, i, (vec_exp(log_q) - p) * (factor * scale));
    }
    return vec_sum(losses);
}

static float index_scores_backward(void *ddots, Dtype dtype, const float *dots,
                                   const float *dscores, float weight, int64_t count) {
    Vec dweight = vec_splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const Vec dot = load_f32(dots + i, count - i);
        const Vec passed = (Vec)((dot > 0) & (VecI)load_f32(dscores + i, count - i));
        dweight = vec_fma(passed, dot, dweight);
        store((Span){ddots, dtype, count}, i, passed * weight);
    }
    return vec_sum(dweight);
}

// Integers that order as the floats do, with -0 equal to +0.
static void to_ranks(float *scores, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const VecI bits = (VecI)load_f32(scores + i, count - i), negative = bits >> 31;
        store_f32(scores + i, (Vec)(((bits & INT32_MAX) ^ negative) - negative), count - i);
    }
}

INLINE int32_t rank_at(const float *ranks, int64_t i) {
    int32_t rank;
    memcpy(&rank, ranks + i, sizeof rank);
    return rank;
}

static int64_t count_above(const float *ranks, int64_t count, int32_t limit) {
    VecI counts = {0};
    int64_t i = 0, total = 0;
    for (; i + LANES <= count; i += LANES)
        counts -= (VecI)load_f32(ranks + i, LANES) > limit;
    for (; i < count; i++)
        total += rank_at(ranks, i) > limit;
    for (int lane = 0; lane < LANES; lane++)
        total += counts[lane];
    return total;
}

static void top_k(int32_t *places, int64_t k, float *scores, int64_t count, int64_t first) {
    to_ranks(scores, count);

    // Bisect for the lowest limit that at most k ranks are above.
    int64_t low = INT32_MIN, high = INT32_MAX, above = 0;
    while (high - low > 1 && above < k) {
        const int64_t middle = (low + high) / 2,
                      found = count_above(scores, count, (int32_t)middle);
        if (found > k) {
            low = middle;
        } else {
            high = middle;
            above = found;
        }
    }

    // The earliest of the ranks at the limit make up the number.
    int64_t ties = k - above;
    for (int64_t i = 0, taken = 0; taken < k; i++) {
        const int32_t rank = rank_at(scores, i);
        const int64_t tie = (rank == high) & (ties > 0);
        places[taken] = (int32_t)(first + i);
        taken += (rank > high) | tie;
        ties -= tie;
    }
}

const AttentionKernels KERNELS(ATTENTION_KERNELS) = {
    .softmax = softmax,
    .softmax_backward = softmax_backward,
    .index_scores = index_scores,
    .add_probabilities = add_probabilities,
    .divergence = divergence,
    .index_scores_backward = index_scores_backward,
    .top_k = top_k,
};
