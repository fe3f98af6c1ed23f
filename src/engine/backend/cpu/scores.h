// What the router and its balance loss share.
#pragma once

#include <math.h>

#include "engine/backend/ops.h"

// One token's scores, each found when it is asked for.
typedef struct {
    const float *logits;
    bool softmax;
    float largest, inverse_sum;
} RouterScores;

static inline RouterScores scores_of(const RouteArgs *a, int64_t t) {
    RouterScores scores = {tensor_at(a->logits, t, 0), a->rule.softmax, -INFINITY, 0};
    float sum = 0;
    for (int64_t e = 0; scores.softmax && e < a->logits.cols; e++)
        scores.largest = fmaxf(scores.largest, scores.logits[e]);
    for (int64_t e = 0; scores.softmax && e < a->logits.cols; e++)
        sum += expf(scores.logits[e] - scores.largest);
    scores.inverse_sum = scores.softmax ? 1 / sum : 0;
    return scores;
}

static inline float score_at(const RouterScores *scores, int64_t e) {
    const float logit = scores->logits[e];
    return scores->softmax ? expf(logit - scores->largest) * scores->inverse_sum
                           : 1 / (1 + expf(-logit));
}

// The best `capacity` candidates so far, best first. An earlier candidate wins a tie.
typedef struct {
    int32_t *ids;
    float *scores;
    int64_t capacity, count;
} TopList;

static inline void top_list_insert(TopList *list, int64_t id, float score) {
    int64_t place = list->count;
    if (place < list->capacity)
        list->count++;
    else if (!(score > list->scores[--place]))
        return;
    for (; place > 0 && score > list->scores[place - 1]; place--) {
        list->ids[place] = list->ids[place - 1];
        list->scores[place] = list->scores[place - 1];
    }
    list->ids[place] = (int32_t)id;
    list->scores[place] = score;
}
