#include "model/moe.h"

#include "base/random.h"
#include "model/linear.h"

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
    moe.experts = mlp_declare(scope_within(scope, "experts"), hidden, width, experts);
    if (config->n_shared_experts)
        moe.shared = mlp_declare(scope_within(scope, "shared_experts"), hidden,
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
    if (pass->force_balance) // the product above still runs, so that a benchmark pays for it
        op_fill_normal(device,
                       &(FillNormalArgs){.out = args.logits,
                                         .key = random_key(pass->random_key, moe->router->prefix),
                                         .first = pass->first_token * experts,
                                         .scale = 1});
    op_route(device, &args);
    return args;
}

static Tensor scratch_slots(const Pass *pass, const char *name, int64_t width) {
    return scratch_tensor(pass->device, name, pass->dtype,
                          pass->tokens * pass->config->num_experts_per_tok, width);
}

// The routing weight is applied before the down projection, not after it. That is the same
// function, and the weight's gradient then needs no expert outputs to be kept.
static LinearInput activation(const MoeSaved *saved) {
    return (LinearInput){
        .values = saved->gate_up, .gated = true, .gate_scale = saved->route.slot_weights};
}

MoeSaved moe_forward(const Pass *pass, const Moe *moe, Tensor out, Tensor x, Tensor residual) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    MoeSaved saved = {.route = route(pass, moe, x)};
    const RouteArgs *routed = &saved.route;

    Tensor so_far = residual;
    if (moe->shared.width) {
        so_far = scratch_tensor(device, "shared expert output", DTYPE_F32, out.rows, out.cols);
        saved.shared = mlp_forward(pass, &moe->shared, so_far, x, residual);
    }
    saved.gate_up = saved_tensor(device, "expert gate and up", pass->dtype,
                                 routed->slot_tokens.rows, 2 * moe->experts.width);
    experts_forward(pass, moe->experts.gate_up, routed->offsets, saved.gate_up,
                    (LinearInput){x, routed->slot_tokens});
    const Tensor outputs = scratch_slots(pass, "expert outputs", out.cols);
    experts_forward(pass, moe->experts.down, routed->offsets, outputs, activation(&saved));
    op_combine(device, &(CombineArgs){
                           .out = out, .rows = outputs, .slots = routed->slots, .addend = so_far});
    device_release(device, mark);
    return saved;
}

// Turns the saved gate_up into its gradient.
static void activation_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved,
                                Tensor dweights, Tensor dy) {
    const ArenaMark mark = scratch_mark(pass->device);
    const RouteArgs *routed = &saved->route;
    const Tensor dactivation =
        scratch_slots(pass, "expert activation gradient", moe->experts.width);
    experts_backward(pass, moe->experts.down, routed->offsets, dactivation,
                     (LinearInput){dy, routed->slot_tokens}, activation(saved));
    op_swiglu_backward(pass->device, &(SwigluBackwardArgs){.dgate_up = saved->gate_up,
                                                           .dscale = dweights,
                                                           .dy = dactivation,
                                                           .gate_up = saved->gate_up,
                                                           .scale = routed->slot_weights});
    device_release(pass->device, mark);
}

void moe_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved, Tensor dx, Tensor dy,
                  Tensor x) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    const RouteArgs *routed = &saved->route;
    if (moe->shared.width)
        mlp_backward(pass, &moe->shared, &saved->shared, dx, dy, plain(x));

    const Tensor dweights = scratch_like(device, "slot weight gradients", routed->slot_weights);
    activation_backward(pass, moe, saved, dweights, dy);

    const Tensor dlogits = scratch_like(device, "router logit gradients", routed->logits);
    op_route_backward(device, &(RouteBackwardArgs){.dlogits = dlogits,
                                                   .load = moe->load,
                                                   .dslot_weights = dweights,
                                                   .real = pass->real,
                                                   .forward = *routed});
    if (pass->balance_loss.scale > 0)
        op_balance_loss(device, &(BalanceLossArgs){.total = pass->balance_loss.total,
                                                   .dlogits = dlogits,
                                                   .starts = pass->starts,
                                                   .real = pass->real,
                                                   .forward = *routed,
                                                   .scale = pass->balance_loss.scale});
    linear_backward(pass, moe->router, dx, dlogits, plain(x), moe->shared.width ? dx : (Tensor){0});

    const Tensor dinputs = scratch_slots(pass, "expert input gradients", dx.cols);
    experts_backward(pass, moe->experts.gate_up, routed->offsets, dinputs, plain(saved->gate_up),
                     (LinearInput){x, routed->slot_tokens});
    op_combine(device,
               &(CombineArgs){.out = dx, .rows = dinputs, .slots = routed->slots, .addend = dx});
    device_release(device, mark);
}
