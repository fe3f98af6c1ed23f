#include "engine/model/moe/moe.h"

#include "base/random.h"
#include "engine/model/moe/expert_parallel.h"
#include "engine/model/moe/experts.h"

Moe moe_declare(Scope scope, const ModelConfig *config) {
    const int64_t hidden = config->hidden_size, experts = config->n_routed_experts;
    const int64_t width = config->moe_intermediate_size;
    Moe moe = {0};
    moe.router = param_add(
        scope, (ParamSpec){.parts = {{"gate.weight", experts}}, .cols = hidden, .fp32 = true});
    if (config->topk_method == TOPK_NOAUX_TC)
        moe.bias = param_add(scope, (ParamSpec){.parts = {{"gate.e_score_correction_bias", 0}},
                                                .cols = experts,
                                                .init = INIT_ZEROS,
                                                .frozen = true});
    moe.experts = mlp_declare_experts(scope_within(scope, "experts"), hidden, width, experts);
    if (config->n_shared_experts)
        moe.shared = mlp_declare_experts(scope_within(scope, "shared_experts"), hidden,
                                         config->n_shared_experts * width, 0);
    moe.load =
        device_tensor(scope.table->device, MEMORY_BUFFERS, "expert load", DTYPE_I64, 1, experts);
    return moe;
}

static RouteArgs route(const Pass *pass, const Moe *moe, Tensor x) {
    Device *device = pass->device;
    const ModelConfig *config = pass->config;
    const int64_t tokens = pass->tokens, experts = config->n_routed_experts,
                  chosen = config->num_experts_per_tok;
    RouteArgs args = {
        .bias = moe->bias ? moe->bias->value : (Tensor){0},
        .rule = {.groups = config->n_group,
                 .kept_groups = config->topk_group,
                 .normalize = config->norm_topk_prob,
                 .scale = (float)config->routed_scaling_factor,
                 .softmax = config->scoring_func == SCORING_SOFTMAX,
                 .group_by_best = config->topk_method != TOPK_NOAUX_TC},
    };
    args.logits = saved_tensor(device, "router logits", DTYPE_F32, tokens, experts);
    args.experts = saved_tensor(device, "chosen experts", DTYPE_I32, tokens, chosen);
    args.slots = saved_tensor(device, "token slots", DTYPE_I32, tokens, chosen);
    args.slot_tokens = saved_tensor(device, "slot tokens", DTYPE_I32, tokens * chosen, 1);
    args.slot_weights = saved_tensor(device, "slot weights", DTYPE_F32, tokens * chosen, 1);
    args.offsets = saved_tensor(device, "expert offsets", DTYPE_I32, 1, experts + 1);

    linear_forward(pass, moe->router, args.logits, plain(x), (Tensor){0});
    // The product above runs all the same, so that a benchmark pays for it.
    const int64_t run = causal_mask_run_len(&pass->own.causal_mask);
    for (int64_t t = 0; pass->force_balance && t < tokens; t += run)
        op_fill_normal(device,
                       &(FillNormalArgs){.out = tensor_rows(args.logits, t, run),
                                         .key = random_key(pass->random_key, moe->router->prefix),
                                         .first = global_token(pass, t) * experts,
                                         .scale = 1});
    op_route(device, &args);
    return args;
}

static Slots slots_of(const RouteArgs *route) {
    return (Slots){route->offsets, route->slots, route->slot_tokens, route->slot_weights};
}

MoeSaved moe_forward(const Pass *pass, const Moe *moe, Tensor out, Tensor x, Tensor residual) {
    Device *device = pass->device;
    MoeSaved saved = {.route = route(pass, moe, x)};
    if (pass->dispatcher) {
        dispatched_forward(pass, moe, &saved, out, x, residual);
        return saved;
    }
    const ArenaMark mark = scratch_mark(device);
    const Slots slots = slots_of(&saved.route);
    Tensor so_far = residual;
    if (moe->shared.width) {
        so_far = scratch_like(device, "shared expert output", residual);
        saved.shared = mlp_forward(pass, &moe->shared, so_far, x, residual);
    }
    saved.gate_up = saved_tensor(device, "expert gate and up", pass->dtype, slots.slot_rows.rows,
                                 2 * moe->experts.width);
    const Activations activations = routed_activations(pass, &moe->experts, saved.gate_up);
    routed_up(pass, &moe->experts, &slots, activations, x);
    routed_down(pass, &moe->experts, &slots, out, activations, so_far);
    device_release(device, mark);
    return saved;
}

// A document's tokens may be on several ranks, and each needs to know what all of them favour.
static void add_balance_loss(const Pass *pass, const RouteArgs *route, Tensor dlogits) {
    const ArenaMark mark = scratch_mark(pass->device);
    const Tensor topk_indices = scratch_like(pass->device, "favourite experts", route->experts);
    op_topk_indices(pass->device, &(TopkIndicesArgs){topk_indices, route->logits});
    op_balance_loss(pass->device,
                    &(BalanceLossArgs){.total = pass->balance_loss.total,
                                       .dlogits = dlogits,
                                       .starts = pass->own.causal_mask.starts,
                                       .real = pass->own.real,
                                       .all_starts = pass->all_starts,
                                       .all_topk_indices = tokens_all_gather(
                                           &pass->sequence, "favourite experts", topk_indices),
                                       .forward = *route,
                                       .scale = pass->balance_loss.scale});
    device_release(pass->device, mark);
}

void moe_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved, Tensor dx, Tensor dy,
                  Tensor x) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    const RouteArgs *routed = &saved->route;
    const Tensor dweights = scratch_like(device, "slot weight gradients", routed->slot_weights);
    if (pass->dispatcher) {
        dispatched_backward(pass, moe, saved, dx, dweights, dy, x);
    } else {
        const Slots slots = slots_of(routed);
        if (moe->shared.width)
            mlp_backward(pass, &moe->shared, &saved->shared, dx, dy, plain(x));
        routed_backward(pass, &moe->experts, &slots,
                        &(RoutedGradients){dx, moe->shared.width ? dx : (Tensor){0}, dweights, dy,
                                           x, saved->gate_up});
    }

    const Tensor dlogits = scratch_like(device, "router logit gradients", routed->logits);
    op_route_backward(device, &(RouteBackwardArgs){.dlogits = dlogits,
                                                   .load = moe->load,
                                                   .dslot_weights = dweights,
                                                   .real = pass->own.real,
                                                   .forward = *routed});
    if (pass->balance_loss.scale > 0)
        add_balance_loss(pass, routed, dlogits);
    linear_backward(pass, moe->router, dx, dlogits, plain(x), dx);
    device_release(device, mark);
}
