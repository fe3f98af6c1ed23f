#include "run/infer/sampling.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"

typedef struct {
    double weight;
    int32_t id;
} WeightedToken;

static int most_likely_first(const void *left, const void *right) {
    const WeightedToken *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight ? 1 : -1) : a->id - b->id;
}

static double total_weight(const WeightedToken *candidates, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++)
        total += candidates[i].weight;
    return total;
}

// How many of the leading candidates are needed to reach `share` of the total weight.
static int64_t count_to_reach(const WeightedToken *candidates, int64_t count, double share) {
    const double wanted = share * total_weight(candidates, count);
    int64_t taken = 0;
    for (double sum = 0; taken < count && sum < wanted; taken++)
        sum += candidates[taken].weight;
    return max_i64(taken, 1);
}

void penalize_repetition(float *logits, int64_t count, const int32_t *ids, int64_t id_count,
                         double penalty) {
    bool *seen = allocate((size_t)count, sizeof *seen);
    for (const int32_t *id = ids; id < ids + id_count; seen[*id++] = true)
        if (!seen[*id])
            logits[*id] = (float)(logits[*id] < 0 ? logits[*id] * penalty : logits[*id] / penalty);
    free(seen);
}

int32_t sample_token(const SamplingParams *s, const float *logits, int64_t count, uint64_t bits) {
    int32_t best = 0;
    for (int32_t id = 0; id < count; id++) {
        if (!isfinite(logits[id]))
            return -1;
        best = logits[id] > logits[best] ? id : best;
    }
    if (s->temperature == 0)
        return best;
    WeightedToken *candidates = reallocate(NULL, (size_t)count, sizeof *candidates);
    for (int32_t id = 0; id < count; id++)
        candidates[id] =
            (WeightedToken){exp(((double)logits[id] - logits[best]) / s->temperature), id};
    if (s->top_k || s->top_p < 1) {
        qsort(candidates, (size_t)count, sizeof *candidates, most_likely_first);
        count = count_to_reach(candidates, s->top_k ? min_i64(s->top_k, count) : count, s->top_p);
    }
    for (int64_t i = 0; i < count; i++) // the most likely token has weight 1
        candidates[i].weight *= candidates[i].weight >= s->min_p;
    const double draw = (double)((bits >> 11) + 1) * 0x1p-53; // in (0, 1]
    const int32_t chosen = candidates[count_to_reach(candidates, count, draw) - 1].id;
    free(candidates);
    return chosen;
}

uint64_t sampling_key(uint64_t seed) {
    return random_key(seed, "sampling");
}
