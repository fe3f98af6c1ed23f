#include "backend/ref/internal.h"

typedef struct {
    double *scores, *group_scores;
    bool *taken, *kept;
} Choice;

static Choice take_choice(const RouteArgs *a, Workspace *workspace) {
    Choice choice;
    choice.scores = workspace_take(workspace, a->logits.cols * (int64_t)sizeof(double));
    choice.group_scores = workspace_take(workspace, a->rule.groups * (int64_t)sizeof(double));
    choice.taken = workspace_take(workspace, a->logits.cols);
    choice.kept = workspace_take(workspace, a->rule.groups);
    return choice;
}

void ref_route_size(const Backend *backend, const RouteArgs *a, Workspace *workspace) {
    take_choice(a, workspace);
}

static void choose_experts(const RouteArgs *a, int64_t t, Choice c) {
    const int64_t experts = a->logits.cols, group_size = experts / a->rule.groups;
    for (int64_t e = 0; e < experts; e++) {
        c.scores[e] = (float)sigmoid(get(a->logits, t, e)) + (float)get(a->bias, 0, e);
        c.taken[e] = false;
    }
    for (int64_t g = 0; g < a->rule.groups; g++) { // a group scores the sum of its best two
        const double *scores = c.scores + g * group_size;
        c.group_scores[g] = 0;
        c.kept[g] = false;
        for (int64_t i = 0; i < min_i64(2, group_size); i++)
            c.group_scores[g] += scores[take_best(scores, c.taken + g * group_size, group_size)];
    }
    for (int64_t i = 0; i < a->rule.kept_groups; i++)
        take_best(c.group_scores, c.kept, a->rule.groups);
    for (int64_t e = 0; e < experts; e++)
        c.taken[e] = !c.kept[e / group_size];
    for (int64_t k = 0; k < a->experts.cols; k++)
        *index_at(a->experts, t, k) = (int32_t)take_best(c.scores, c.taken, experts);
}

static double chosen_score(const RouteArgs *a, int64_t t, int64_t k) {
    return sigmoid(get(a->logits, t, *index_at(a->experts, t, k)));
}

static double normaliser(const RouteArgs *a, int64_t t) {
    double sum = 1e-20;
    for (int64_t k = 0; k < a->experts.cols; k++)
        sum += chosen_score(a, t, k);
    return a->rule.normalize ? sum : 1;
}

void ref_route(const Backend *backend, const RouteArgs *a, Workspace *workspace) {
    const Choice choice = take_choice(a, workspace);
    for (int64_t t = 0; t < a->logits.rows; t++)
        choose_experts(a, t, choice);

    int32_t slot = 0;
    *index_at(a->offsets, 0, 0) = 0;
    for (int64_t e = 0; e < a->logits.cols; e++) {
        for (int64_t t = 0; t < a->logits.rows; t++) {
            for (int64_t k = 0; k < a->experts.cols; k++) {
                if (*index_at(a->experts, t, k) != e)
                    continue;
                *index_at(a->slots, t, k) = slot;
                *index_at(a->slot_tokens, slot, 0) = (int32_t)t;
                set(a->slot_weights, slot++, 0,
                    a->rule.scale * chosen_score(a, t, k) / normaliser(a, t));
            }
        }
        *index_at(a->offsets, 0, e + 1) = slot;
    }
}

void ref_route_backward(const Backend *backend, const RouteBackwardArgs *a, Workspace *workspace) {
    const RouteArgs *f = &a->forward;
    ref_fill(backend, &(FillArgs){.out = a->dlogits}, workspace);
    for (int64_t t = 0; t < f->logits.rows; t++) {
        double through_sum = 0;
        for (int64_t k = 0; k < f->experts.cols && f->rule.normalize; k++) {
            const int64_t slot = *index_at(f->slots, t, k);
            through_sum += get(f->slot_weights, slot, 0) * get(a->dslot_weights, slot, 0);
        }
        for (int64_t k = 0; k < f->experts.cols; k++) {
            const int64_t e = *index_at(f->experts, t, k);
            const double dweight = get(a->dslot_weights, *index_at(f->slots, t, k), 0);
            const double dscore = (f->rule.scale * dweight - through_sum) / normaliser(f, t);
            const double score = chosen_score(f, t, k);
            set(a->dlogits, t, e, dscore * score * (1 - score));
            ++*(int64_t *)tensor_at(a->load, 0, e);
        }
    }
}

void ref_combine(const Backend *backend, const CombineArgs *a, Workspace *workspace) {
    for (int64_t t = 0; t < a->out.rows; t++) {
        for (int64_t j = 0; j < a->out.cols; j++) {
            double sum = get(a->addend, t, j);
            for (int64_t k = 0; k < a->slots.cols; k++)
                sum += get(a->rows, *index_at(a->slots, t, k), j);
            set(a->out, t, j, sum);
        }
    }
}

void ref_balance_bias(const Backend *backend, const BalanceBiasArgs *a, Workspace *workspace) {
    const int64_t *load = tensor_at(a->load, 0, 0), experts = a->load.cols;
    double mean = 0;
    for (int64_t e = 0; e < experts; e++)
        mean += (double)load[e];
    mean /= (double)experts;
    for (int64_t e = 0; e < experts; e++)
        add(a->bias, 0, e, (double)a->rate * (((double)load[e] < mean) - ((double)load[e] > mean)));
}
