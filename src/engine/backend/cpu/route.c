// The router: each token's experts, then a counting sort of the choices by expert.
#include "engine/backend/cpu/internal.h"
#include "engine/backend/cpu/scores.h"

enum { TASK_TOKENS = 64 };

typedef struct {
    float *scores, *top_scores; // [E] each
    int32_t *groups;
    bool *kept;
} RouterBuffers;

static RouterBuffers take_router_buffers(const RouteArgs *a, Workspace *workspace) {
    RouterBuffers buffers;
    buffers.scores = workspace_take(workspace, a->logits.cols * 4);
    buffers.top_scores = workspace_take(workspace, a->logits.cols * 4);
    buffers.groups = workspace_take(workspace, a->rule.groups * 4);
    buffers.kept = workspace_take(workspace, a->rule.groups);
    return buffers;
}

static void keep_best_groups(const RouteArgs *a, const RouterBuffers *buffers) {
    const RoutingRule *rule = &a->rule;
    const int64_t size = a->logits.cols / rule->groups;
    TopList groups = {buffers->groups, buffers->top_scores, rule->kept_groups, 0};
    for (int64_t g = 0; g < rule->groups; g++) {
        float best[2] = {0};
        TopList two = {(int32_t[2]){0}, best, rule->group_by_best ? 1 : 2, 0};
        for (int64_t e = g * size; e < (g + 1) * size && rule->kept_groups < rule->groups; e++)
            top_list_insert(&two, e, buffers->scores[e]);
        top_list_insert(&groups, g, best[0] + best[1]);
        buffers->kept[g] = false;
    }
    for (int64_t i = 0; i < groups.count; i++)
        buffers->kept[groups.ids[i]] = true;
}

static void choose_task(const void *args, int64_t index, Workspace *scratch) {
    const RouteArgs *a = args;
    const RouterBuffers buffers = take_router_buffers(a, scratch);
    const float *bias = (const float *)a->bias.data;
    const int64_t experts = a->logits.cols, size = experts / a->rule.groups;
    for (int64_t t = index * TASK_TOKENS; t < min_i64((index + 1) * TASK_TOKENS, a->logits.rows);
         t++) {
        const RouterScores scores = scores_of(a, t);
        for (int64_t e = 0; e < experts; e++)
            buffers.scores[e] = score_at(&scores, e) + (bias ? bias[e] : 0);
        keep_best_groups(a, &buffers);
        TopList chosen = {tensor_at(a->experts, t, 0), buffers.top_scores, a->experts.cols, 0};
        for (int64_t g = 0; g < a->rule.groups; g++) {
            for (int64_t e = g * size; e < (g + 1) * size && buffers.kept[g]; e++)
                top_list_insert(&chosen, e, buffers.scores[e]);
        }
    }
}

static void assign_slots(const RouteArgs *a) {
    const int32_t *experts = tensor_at(a->experts, 0, 0);
    int32_t *offsets = tensor_at(a->offsets, 0, 0), *slots = tensor_at(a->slots, 0, 0);
    int32_t *slot_tokens = tensor_at(a->slot_tokens, 0, 0);
    memset(offsets, 0, (size_t)tensor_bytes(a->offsets));
    for (int64_t i = 0; i < a->slot_tokens.rows; i++)
        offsets[experts[i]]++;
    for (int64_t e = 1; e < a->offsets.cols; e++)
        offsets[e] += offsets[e - 1];
    // Filling each expert from its end leaves its offset at its start.
    for (int64_t t = a->experts.rows - 1, i = a->slot_tokens.rows - 1; t >= 0; t--) {
        for (int64_t k = 0; k < a->experts.cols; k++, i--) {
            slots[i] = --offsets[experts[i]];
            slot_tokens[slots[i]] = (int32_t)t;
        }
    }
}

static float normalizer(const RouteArgs *a, const RouterScores *scores, const int32_t *experts) {
    float sum = 0;
    for (int64_t k = 0; k < a->experts.cols && a->rule.normalize; k++)
        sum += score_at(scores, experts[k]);
    return a->rule.normalize ? sum + 1e-20F : 1;
}

static void write_slot_weights(const void *args, int64_t first, int64_t end) {
    const RouteArgs *a = args;
    float *weights = tensor_at(a->slot_weights, 0, 0);
    for (int64_t t = first; t < end; t++) {
        const RouterScores scores = scores_of(a, t);
        const int32_t *experts = tensor_at(a->experts, t, 0), *slots = tensor_at(a->slots, t, 0);
        const float divisor = normalizer(a, &scores, experts);
        for (int64_t k = 0; k < a->experts.cols; k++)
            weights[slots[k]] = score_at(&scores, experts[k]) / divisor * a->rule.scale;
    }
}

static ThreadWorkspaces plan_route(const Backend *backend, const RouteArgs *a,
                                   Workspace *workspace) {
    Workspace one = {0};
    take_router_buffers(a, &one);
    return take_thread_workspaces(backend, workspace, one);
}

void cpu_route_size(const Backend *backend, const RouteArgs *a, Workspace *workspace) {
    plan_route(backend, a, workspace);
}

void cpu_route(const Backend *backend, const RouteArgs *a, Workspace *workspace) {
    parallel_tasks(backend, choose_task, a, ceil_div(a->logits.rows, TASK_TOKENS),
                   plan_route(backend, a, workspace));
    assign_slots(a);
    parallel_ranges(backend, write_slot_weights, a, a->logits.rows, a->logits.cols);
}

static void route_backward_rows(const void *args, int64_t first, int64_t end) {
    const RouteBackwardArgs *a = args;
    const RouteArgs *f = &a->forward;
    const float *weights = tensor_at(f->slot_weights, 0, 0),
                *dweights = tensor_at(a->dslot_weights, 0, 0);
    for (int64_t t = first; t < end; t++) {
        const RouterScores scores = scores_of(f, t);
        const int32_t *experts = tensor_at(f->experts, t, 0), *slots = tensor_at(f->slots, t, 0);
        const float divisor = normalizer(f, &scores, experts);
        float through_sum = 0, through_softmax = 0, *dlogits = tensor_at(a->dlogits, t, 0);
        for (int64_t k = 0; k < f->experts.cols && f->rule.normalize; k++)
            through_sum += weights[slots[k]] * dweights[slots[k]];
        memset(dlogits, 0, (size_t)a->dlogits.cols * sizeof *dlogits);
        for (int64_t k = 0; k < f->experts.cols; k++) {
            const float score = score_at(&scores, experts[k]);
            const float dscore = (f->rule.scale * dweights[slots[k]] - through_sum) / divisor;
            dlogits[experts[k]] = dscore * score * (scores.softmax ? 1 : 1 - score);
            through_softmax += dscore * score;
        }
        for (int64_t e = 0; scores.softmax && e < f->logits.cols; e++)
            dlogits[e] -= through_softmax * score_at(&scores, e);
    }
}

void cpu_route_backward(const Backend *backend, const RouteBackwardArgs *a, Workspace *workspace) {
    parallel_ranges(backend, route_backward_rows, a, a->dlogits.rows, a->dlogits.cols);
    const int32_t *real = tensor_at(a->real, 0, 0);
    int64_t *load = tensor_at(a->load, 0, 0);
    for (int64_t t = 0; t < a->real.rows; t++) {
        const int32_t *experts = tensor_at(a->forward.experts, t, 0);
        for (int64_t k = 0; k < a->forward.experts.cols; k++)
            load[experts[k]] += real[t] != 0;
    }
}
