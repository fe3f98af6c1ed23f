// The MoE router: its top-k, its gradients and its balance loss. Each warp handles one token.
#include "engine/backend/cuda/kernels/ranking.cuh"
#include "engine/backend/cuda/kernels/router_scores.cuh"
#include "engine/backend/cuda/kernels/slots.cuh"

namespace {

constexpr int THREADS = 128, WARPS = THREADS / WARP;

// ---- Top-k

// Returns one warp's shared memory: a score per expert group, and then a radix key per expert.
ANYWHERE int64_t topk_shared_bytes(int64_t groups, int64_t experts) {
    return 8 * groups + round_up(4 * experts, 8);
}

__device__ int64_t token_of_warp() {
    return grid_index() / WARP;
}

// Each lane scans the keys of every 32nd expert. An expert whose key is 0 cannot be chosen.
__device__ void warp_top_k(uint32_t *radix_keys, int experts, int32_t *chosen, int count) {
    uint32_t best_key = 0;
    int best = 0;
    for (int k = 0, taken = 0; k < count; k++) {
        if (k == 0 || taken == best) {
            best_key = 0;
            for (int e = lane_index(); e < experts; e += WARP) {
                best = radix_keys[e] > best_key ? e : best;
                best_key = max(best_key, radix_keys[e]);
            }
        }
        const bool has_max = best_key == __reduce_max_sync(ALL_LANES, best_key);
        taken = __reduce_min_sync(ALL_LANES, has_max ? best : experts);
        if (taken % WARP == lane_index()) {
            radix_keys[taken] = 0;
            chosen[k] = taken;
        }
    }
}

__device__ void drop_worst_groups(uint32_t *radix_keys, double *group_scores, int experts,
                                  const RoutingRule &rule) {
    const int groups = (int)rule.groups, size = experts / groups;
    __syncwarp();
    for (int g = lane_index(); g < groups; g += WARP) {
        uint32_t best = 0, second = 0;
        // Each lane starts at a different offset, to avoid bank conflicts.
        for (int i = 0, e = g % size; i < size; i++, e = e + 1 < size ? e + 1 : 0) {
            second = max(second, min(best, radix_keys[g * size + e]));
            best = max(best, radix_keys[g * size + e]);
        }
        group_scores[g] = (double)from_radix_key(best) +
                          (rule.group_by_best || size == 1 ? 0 : from_radix_key(second));
    }
    __syncwarp();
    for (int g = lane_index(); g < groups; g += WARP) {
        const double own = group_scores[g];
        int better = 0;
        for (int other = 0; other < groups && better < rule.kept_groups; other++)
            better += other < g ? group_scores[other] >= own : group_scores[other] > own;
        for (int i = 0; better == rule.kept_groups && i < size; i++)
            radix_keys[g * size + i] = 0;
    }
    __syncwarp();
}

template <typename Real>
__device__ float normalizer(const RouteArgs &a, const RouterScores<Real> &scores,
                            const int32_t *chosen) {
    if (!a.rule.normalize)
        return 1;
    float sum = 0;
#pragma unroll 1
    for (int k = lane_index(); k < a.experts.cols; k += WARP)
        sum += (float)scores[chosen[k]];
    return warp_sum(sum) + MIN_DIVISOR;
}

// Scores are computed in double precision and rounded once, so near ties resolve as in `ref`.
__global__ void choose_experts(const __grid_constant__ RouteArgs a, float *weights) {
    const int64_t t = token_of_warp();
    if (t >= a.logits.rows)
        return;
    const int experts = (int)a.logits.cols, count = (int)a.experts.cols;
    double *group_scores = reinterpret_cast<double *>(
        shared_memory() + warp_index() * topk_shared_bytes(a.rule.groups, experts));
    uint32_t *radix_keys = reinterpret_cast<uint32_t *>(group_scores + a.rule.groups);
    const RouterScores<double> scores(a, t);
    const float *bias = row_of<float>(a.bias, 0);
#pragma unroll 2
    for (int e = lane_index(); e < experts; e += WARP)
        radix_keys[e] = to_radix_key((float)scores[e] + (bias ? bias[e] : 0));
    if (a.rule.kept_groups < a.rule.groups)
        drop_worst_groups(radix_keys, group_scores, experts, a.rule);
    int32_t *chosen = row_of<int32_t>(a.experts, t);
    warp_top_k(radix_keys, experts, chosen, count);
    __syncwarp();
    const float divisor = normalizer(a, scores, chosen);
#pragma unroll 1
    for (int k = lane_index(); k < count; k += WARP)
        weights[t * count + k] = (float)scores[chosen[k]] / divisor * a.rule.scale;
}

__global__ void choose_topk_indices(const __grid_constant__ TopkIndicesArgs a) {
    const int64_t t = token_of_warp();
    if (t >= a.logits.rows)
        return;
    const int experts = (int)a.logits.cols;
    uint32_t *radix_keys = reinterpret_cast<uint32_t *>(
        shared_memory() + warp_index() * topk_shared_bytes(0, experts));
    for (int e = lane_index(); e < experts; e += WARP)
        radix_keys[e] = to_radix_key(row_of<float>(a.logits, t)[e]);
    warp_top_k(radix_keys, experts, row_of<int32_t>(a.experts, t), (int)a.experts.cols);
}

LaunchShape topk_launch(Tensor logits, int64_t groups) {
    const int64_t each = topk_shared_bytes(groups, logits.cols),
                  warps = WARPS * each <= MAX_SHARED_BYTES ? WARPS : 1;
    return {{ceil_div(logits.rows, warps)}, (int)warps * WARP, (size_t)(warps * each)};
}

// ---- The backward pass

__global__ void route_gradients(const __grid_constant__ RouteBackwardArgs a) {
    const RouteArgs &f = a.forward;
    const int64_t t = token_of_warp();
    if (t >= f.logits.rows)
        return;
    const RouterScores<float> scores(f, t);
    const int32_t *chosen = row_of<int32_t>(f.experts, t), *slots = row_of<int32_t>(f.slots, t);
    const float *dweights = row_of<float>(a.dslot_weights, 0);
    const auto sum_over_choices = [&](auto term) {
        float sum = 0;
#pragma unroll 1
        for (int k = lane_index(); k < f.experts.cols; k += WARP)
            sum += term(k);
        return warp_sum(sum);
    };
    const auto weighted = [&](int k) {
        return row_of<float>(f.slot_weights, 0)[slots[k]] * dweights[slots[k]];
    };
    const float divisor = normalizer(f, scores, chosen),
                through_sum = f.rule.normalize ? sum_over_choices(weighted) : 0;
    const auto direct = [&](int k) {
        return (f.rule.scale * dweights[slots[k]] - through_sum) / divisor *
               scores.derivative(scores[chosen[k]]);
    };
    const float through_softmax = scores.softmax ? sum_over_choices(direct) : 0;
    float *dlogits = row_of<float>(a.dlogits, t);
    for (int e = lane_index(); e < f.logits.cols; e += WARP)
        dlogits[e] = scores.softmax ? -through_softmax * scores[e] : 0;
    __syncwarp();
#pragma unroll 1
    for (int k = lane_index(); k < f.experts.cols; k += WARP)
        dlogits[chosen[k]] += direct(k);
}

// Runs one warp per expert.
__global__ void count_load(const __grid_constant__ RouteBackwardArgs a) {
    const int64_t e = grid_index() / WARP;
    if (e >= a.load.cols)
        return;
    const int32_t *offsets = row_of<int32_t>(a.forward.offsets, 0),
                  *tokens = row_of<int32_t>(a.forward.slot_tokens, 0);
    int count = 0;
    for (int slot = offsets[e] + lane_index(); slot < offsets[e + 1]; slot += WARP)
        count += row_of<int32_t>(a.real, 0)[tokens[slot]] != 0;
    count = __reduce_add_sync(ALL_LANES, count);
    if (lane_index() == 0)
        row_of<int64_t>(a.load, 0)[e] += count;
}

} // namespace

void cuda_route(const Backend *, const RouteArgs *a, Workspace *workspace) {
    const RouteWorkspace ws = route_workspace(a, workspace);
    launch(choose_experts, topk_launch(a->logits, a->rule.groups), *a, ws.weights);
    sort_into_slots({{a->offsets, a->slots, a->slot_tokens, {}, a->experts, 0, 1},
                     ws.counts,
                     true,
                     ws.weights,
                     reinterpret_cast<float *>(a->slot_weights.data)});
}

void cuda_topk_indices(const Backend *, const TopkIndicesArgs *a, Workspace *) {
    launch(choose_topk_indices, topk_launch(a->logits, 0), *a);
}

void cuda_route_backward(const Backend *, const RouteBackwardArgs *a, Workspace *) {
    launch(route_gradients, {{ceil_div(a->dlogits.rows, WARPS)}, THREADS}, *a);
    launch(count_load, {{ceil_div(a->load.cols, WARPS)}, THREADS}, *a);
}
