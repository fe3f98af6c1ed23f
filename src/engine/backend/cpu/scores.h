// The router's scores: the sigmoid or the softmax of a token's logits.
#pragma once

#include <math.h>

#include "engine/backend/ops.h"

// One token's scores, which score_at() computes on demand.
typedef struct {
    const float *logits;
    bool softmax;
    float largest, inverse_sum;
} Scores;

static inline Scores scores_of(const RouteArgs *a, int64_t t) {
    Scores scores = {tensor_at(a->logits, t, 0), a->rule.softmax, -INFINITY, 0};
    float sum = 0;
    for (int64_t e = 0; scores.softmax && e < a->logits.cols; e++)
        scores.largest = fmaxf(scores.largest, scores.logits[e]);
    for (int64_t e = 0; scores.softmax && e < a->logits.cols; e++)
        sum += expf(scores.logits[e] - scores.largest);
    scores.inverse_sum = scores.softmax ? 1 / sum : 0;
    return scores;
}

static inline float score_at(const Scores *scores, int64_t e) {
    const float logit = scores->logits[e];
    return scores->softmax ? expf(logit - scores->largest) * scores->inverse_sum
                           : 1 / (1 + expf(-logit));
}
