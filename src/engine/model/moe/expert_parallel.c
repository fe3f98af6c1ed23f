#include "engine/model/moe/expert_parallel.h"

#include "engine/model/moe/experts.h"

static DispatchedTokens take_dispatched_tokens(const Pass *pass, const Moe *moe, MemoryKind kind,
                                               int64_t rows) {
    Device *device = pass->device;
    const int64_t width = pass->config->hidden_size;
    DispatchedTokens t = {0};
    if (pass->dispatches_mxfp8 && moe->experts.gate_up->mxfp8) {
        t.mx.codes = device_tensor(device, kind, "dispatched codes", DTYPE_U8, rows, width);
        t.mx.scales = device_tensor(device, kind, "dispatched scales", DTYPE_U8, rows,
                                    ceil_div(width, MX_BLOCK));
    } else {
        t.values = device_tensor(device, kind, "dispatched tokens", pass->dtype, rows, width);
    }
    return t;
}

// `also` is optional. Quantising takes scratch memory, which the caller releases.
static void send_tokens(const Pass *pass, const Moe *moe, Round *round, DispatchedTokens there,
                        Tensor x, Payload also) {
    if (tensor_present(there.values)) {
        dispatch_start(round, (Payload[]){{x, there.values}, also, NO_PAYLOAD});
        return;
    }
    const MxTensor home = take_dispatched_tokens(pass, moe, MEMORY_SCRATCH, x.rows).mx;
    const Range t = round->tokens;
    op_quantize(pass->device, &(QuantizeArgs){.mx = {tensor_rows(home.codes, t.first, t.count),
                                                     tensor_rows(home.scales, t.first, t.count)},
                                              .x = tensor_rows(x, t.first, t.count)});
    dispatch_start(
        round, (Payload[]){
                   {home.codes, there.mx.codes}, {home.scales, there.mx.scales}, also, NO_PAYLOAD});
}

static Tensor scratch_there(const Pass *pass, const char *name, Dtype dtype, int64_t width) {
    return scratch_tensor(pass->device, name, dtype, dispatcher_rows(pass->dispatcher), width);
}

static Tensor decoded(const Pass *pass, const Round *round, DispatchedTokens t) {
    if (tensor_present(t.values))
        return t.values;
    const Tensor values = scratch_there(pass, "decoded tokens", DTYPE_BF16, t.mx.codes.cols);
    op_dequantize(pass->device, &(DequantizeArgs){tensor_rows(values, 0, round->rows),
                                                  {tensor_rows(t.mx.codes, 0, round->rows),
                                                   tensor_rows(t.mx.scales, 0, round->rows)}});
    return values;
}

static Tensor column(Tensor t) {
    return tensor_reshape(t, 1);
}

// The routing weights, a row for each token, and room for those that arrive.
static Payload weights_payload(const Pass *pass, const RouteArgs *route) {
    const int64_t chosen = route->slots.cols;
    const Tensor home =
        scratch_tensor(pass->device, "routing weights", DTYPE_F32, pass->tokens, chosen);
    op_copy_rows(pass->device, &(CopyRowsArgs){.out = column(home),
                                               .x = route->slot_weights,
                                               .from = column(route->slots)});
    return (Payload){home, scratch_there(pass, "routing weights", DTYPE_F32, chosen)};
}

static Slots sort_arrivals(const Pass *pass, const Moe *moe, const Round *round, Tensor weights) {
    Device *device = pass->device;
    const Range experts = moe->experts.down->experts;
    const int64_t room = pass->dispatcher->slot_capacity;
    Slots s = {.spare = room - round->slots};
    s.offsets = scratch_tensor(device, "expert offsets", DTYPE_I32, 1, experts.count + 1);
    s.slots =
        tensor_rows(scratch_there(pass, "token slots", DTYPE_I32, weights.cols), 0, round->rows);
    s.slot_rows = scratch_tensor(device, "slot tokens", DTYPE_I32, room, 1);
    s.slot_weights = scratch_tensor(device, "slot weights", DTYPE_F32, room, 1);
    const Tensor choices = scratch_like(device, "slot choices", s.slot_rows);
    op_sort_choices(device, &(SortChoicesArgs){s.offsets, s.slots, s.slot_rows, choices,
                                               round->choices, experts.first, 1});
    op_copy_rows(device, &(CopyRowsArgs){.out = tensor_rows(s.slot_weights, 0, round->slots),
                                         .x = column(weights),
                                         .from = tensor_rows(choices, 0, round->slots)});
    return s;
}

typedef struct {
    const Pass *pass;
    const Moe *moe;
    MoeSaved *saved;
    Tensor out, x, residual;
    DispatchedTokens arrived;
    Payload weights;
    Tensor so_far; // the residual, and the shared expert's output once that has run
} Forward;

static void forward_round(const Forward *f, Round *round) {
    const Pass *pass = f->pass;
    const Moe *moe = f->moe;
    const ArenaMark mark = scratch_mark(pass->device);
    send_tokens(pass, moe, round, f->arrived, f->x, f->weights);
    if (moe->shared.width && !tensor_present(f->saved->shared.gate_up))
        f->saved->shared = mlp_forward(pass, &moe->shared, f->so_far, f->x, f->residual);
    dispatch_finish(round);
    device_release(pass->device, mark);

    const Slots slots = sort_arrivals(pass, moe, round, f->weights.there);
    const Activations activations = routed_activations(pass, &moe->experts, f->saved->gate_up);
    const ArenaMark sorted = scratch_mark(pass->device);
    routed_up(pass, &moe->experts, &slots, activations, decoded(pass, round, f->arrived));
    device_release(pass->device, sorted);
    const Tensor outputs = scratch_there(pass, "expert outputs", pass->dtype, f->out.cols);
    routed_down(pass, &moe->experts, &slots, outputs, activations, (Tensor){0});
    dispatch_combine(round, (Payload[]){{f->out, outputs}, NO_PAYLOAD}, f->so_far);
}

void dispatched_forward(const Pass *pass, const Moe *moe, MoeSaved *saved, Tensor out, Tensor x,
                        Tensor residual) {
    Device *device = pass->device;
    Dispatcher *dispatcher = pass->dispatcher;
    const ArenaMark mark = scratch_mark(device);
    Forward f = {pass, moe, saved, out, x, residual, .so_far = residual};
    saved->gate_up = saved_tensor(device, "expert gate and up", pass->dtype,
                                  dispatcher->slot_capacity, 2 * moe->experts.width);
    f.arrived = take_dispatched_tokens(pass, moe, pass->selective ? MEMORY_SCRATCH : MEMORY_SAVED,
                                       dispatcher_rows(dispatcher));
    if (!pass->selective)
        saved->arrived = f.arrived;
    f.weights = weights_payload(pass, &saved->route);
    if (moe->shared.width)
        f.so_far = scratch_like(device, "shared expert output", residual);

    const ArenaMark rounds = scratch_mark(device);
    Round round = dispatch_plan(dispatcher, saved->route.experts, 0);
    while (range_end(round.tokens) < pass->tokens) {
        device_release(device, rounds);
        round = dispatch_plan(dispatcher, saved->route.experts, range_end(round.tokens));
        forward_round(&f, &round);
    }
    if (round.tokens.first > 0) {
        device_release(device, rounds);
        round = dispatch_plan(dispatcher, saved->route.experts, 0);
    }
    forward_round(&f, &round);
    device_release(device, mark);
}

typedef struct {
    const Pass *pass;
    const Moe *moe;
    const MoeSaved *saved;
    Tensor dx, dy, x;
    DispatchedTokens arrived;
    Payload weights;
    Tensor dweights; // a row for each token
} Backward;

static void backward_round(const Backward *b, Round *round) {
    const Pass *pass = b->pass;
    const Moe *moe = b->moe;
    Device *device = pass->device;
    const bool overflow = round->tokens.first > 0;
    if (overflow || pass->selective) {
        const ArenaMark mark = scratch_mark(device);
        send_tokens(pass, moe, round, b->arrived, b->x, NO_PAYLOAD);
        dispatch_finish(round);
        device_release(device, mark);
    }
    const Tensor gradients = scratch_there(pass, "dispatched gradients", pass->dtype, b->dy.cols);
    dispatch_start(round, (Payload[]){{b->dy, gradients}, b->weights, NO_PAYLOAD});
    if (moe->shared.width && !overflow)
        mlp_backward(pass, &moe->shared, &b->saved->shared, b->dx, b->dy, plain(b->x));
    dispatch_finish(round);

    const Slots slots = sort_arrivals(pass, moe, round, b->weights.there);
    RoutedGradients g = {.dx = gradients,
                         .dy = gradients,
                         .x = decoded(pass, round, b->arrived),
                         .gate_up = b->saved->gate_up};
    g.dslot_weights = scratch_like(device, "slot weight gradients", slots.slot_weights);
    if (overflow)
        routed_up(pass, &moe->experts, &slots, (Activations){g.gate_up}, g.x);
    routed_backward(pass, &moe->experts, &slots, &g);
    const Tensor dweights = tensor_rows(b->weights.there, 0, round->rows); // they have been sorted
    op_copy_rows(device, &(CopyRowsArgs){.out = column(dweights),
                                         .x = g.dslot_weights,
                                         .from = column(slots.slots)});
    dispatch_combine(round, (Payload[]){{b->dx, gradients}, {b->dweights, dweights}, NO_PAYLOAD},
                     moe->shared.width ? b->dx : (Tensor){0});
}

void dispatched_backward(const Pass *pass, const Moe *moe, const MoeSaved *saved, Tensor dx,
                         Tensor dslot_weights, Tensor dy, Tensor x) {
    Device *device = pass->device;
    const ArenaMark mark = scratch_mark(device);
    Backward b = {pass, moe, saved,          dx,
                  dy,   x,   saved->arrived, weights_payload(pass, &saved->route)};
    if (pass->selective)
        b.arrived =
            take_dispatched_tokens(pass, moe, MEMORY_SCRATCH, dispatcher_rows(pass->dispatcher));
    b.dweights = scratch_like(device, "routing weight gradients", b.weights.home);
    const ArenaMark rounds = scratch_mark(device);
    for (int64_t first = 0; first < pass->tokens;) {
        Round round = dispatch_plan(pass->dispatcher, saved->route.experts, first);
        backward_round(&b, &round);
        device_release(device, rounds);
        first = range_end(round.tokens);
    }
    op_copy_rows(device, &(CopyRowsArgs){.out = dslot_weights,
                                         .x = column(b.dweights),
                                         .to = column(saved->route.slots)});
    device_release(device, mark);
}
