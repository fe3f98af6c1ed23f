#include "engine/parallel/expert_dispatch.h"

#include <math.h>
#include <stdlib.h>

#include "engine/parallel/expert_counts.h"
#include "engine/parallel/process_groups.h"

// There is always room for one token from every rank, and never for more than can come.
static int64_t capacity_for(const EngineSettings *settings, int64_t tokens, double even_each,
                            int64_t most_each) {
    const double wanted = ceil(settings->parallel.capacity * even_each * (double)tokens);
    const int64_t limit =
        min_i64(tokens * most_each, INT32_MAX / settings->model.num_experts_per_tok);
    return max_i64(most_each, (int64_t)fmin(wanted, (double)limit));
}

Dispatcher dispatcher_create(Device *device, Comm *comm, const Layout *layout,
                             const EngineSettings *settings, int64_t tokens) {
    const ModelConfig *config = &settings->model;
    const Group ranks = layout->experts;
    const int domain = layout->domain, domains = ranks.size / domain, own = ranks.index / domain;
    const int64_t each = config->n_routed_experts / ranks.size,
                  chosen = config->num_experts_per_tok;
    Dispatcher d = {device, comm, config, ranks, domain, .tokens = tokens};
    if (domains > 1)
        d.hops[d.hop_count++] = (Hop){
            across_domains(layout), true, 0, each * domain,
            capacity_for(settings, tokens, domains * even_share(config, each * domain), domains)};
    if (domain > 1)
        d.hops[d.hop_count++] = (Hop){
            within_domain(layout), false, own * each * domain, each,
            capacity_for(settings, tokens, ranks.size * even_share(config, each), ranks.size)};
    d.slot_capacity =
        capacity_for(settings, tokens, (double)chosen, ranks.size * min_i64(chosen, each));
    d.counts = allocate((size_t)traffic_table_size(&d), sizeof *d.counts);
    d.offsets = allocate((size_t)config->n_routed_experts + 1, sizeof *d.offsets);
    return d;
}

void dispatcher_free(Dispatcher *dispatcher) {
    free(dispatcher->counts);
    free(dispatcher->offsets);
    *dispatcher = (Dispatcher){0};
}

static int64_t total_traffic(const Dispatcher *d, const Hop *hop,
                             int64_t (*traffic)(const Dispatcher *, const Hop *, int)) {
    int64_t rows = 0;
    for (int member = 0; member < hop->group.size; member++)
        rows += traffic(d, hop, member);
    return rows;
}

// Memory is taken by capacity, so that it does not depend on the routing.
static Tensor buffer(const Dispatcher *d, const char *name, int64_t capacity, int64_t rows,
                     Tensor like) {
    return tensor_rows(scratch_tensor(d->device, name, like.dtype, capacity, like.cols), 0, rows);
}

Round dispatch_plan(Dispatcher *d, Tensor experts, int64_t first) {
    Round round = {.dispatcher = d, .tokens = traffic_agree(d, experts, first)};
    round.slots = traffic_slots(d);
    round.choices = tensor_rows(experts, first, round.tokens.count);
    for (int h = 0; h < d->hop_count; h++) {
        const Hop *hop = &d->hops[h];
        const int64_t sent = total_traffic(d, hop, traffic_to);
        const Tensor index = {.dtype = DTYPE_I32, .cols = 1};
        SortChoicesArgs *sorted = &round.sorted[h];
        *sorted = (SortChoicesArgs){.experts = round.choices,
                                    .first_expert = hop->first_expert,
                                    .experts_each = hop->experts_each};
        sorted->offsets =
            scratch_tensor(d->device, "dispatch offsets", DTYPE_I32, 1, hop->group.size + 1);
        sorted->slots = buffer(d, "dispatch slots", h ? d->hops[0].capacity : d->tokens,
                               round.choices.rows, experts);
        sorted->slot_rows = buffer(d, "dispatch rows", hop->capacity, sent, index);
        sorted->slot_choices = buffer(d, "dispatch rows", hop->capacity, sent, index);
        round.rows = total_traffic(d, hop, traffic_from);
        round.choices = buffer(d, "dispatched choices", hop->capacity, round.rows, experts);
    }
    return round;
}

// Going out, `near` is sent and `far` received. Both hold the rows for each member in turn.
static void trade_rows(Round *round, const Hop *hop, Tensor near, Tensor far, bool going_out) {
    const Dispatcher *d = round->dispatcher;
    for (int64_t member = 0, sent = 0, received = 0; member < hop->group.size; member++) {
        const Tensor ours = tensor_rows(near, sent, traffic_to(d, hop, (int)member)),
                     theirs = tensor_rows(far, received, traffic_from(d, hop, (int)member));
        send_and_receive(d->device, &round->exchange, (int)member, going_out ? theirs : ours,
                         going_out ? ours : theirs);
        sent += ours.rows;
        received += theirs.rows;
    }
}

static void send_rows(Round *round, int h, Tensor x, Tensor arrival) {
    const Dispatcher *d = round->dispatcher;
    const Tensor index = round->sorted[h].slot_rows,
                 packed = buffer(d, "tokens to send", d->hops[h].capacity, index.rows, x);
    op_copy_rows(d->device, &(CopyRowsArgs){.out = packed, .x = x, .from = index});
    trade_rows(round, &d->hops[h], packed, arrival, true);
}

// The choices travel with every trip, and each hop sorts by them.
static void start_hop(Round *round, int h) {
    const Dispatcher *d = round->dispatcher;
    const bool last = h + 1 == d->hop_count;
    op_sort_choices(d->device, &round->sorted[h]);
    round->exchange = exchange_open(d->comm, CHANNEL_MODEL, d->hops[h].group);
    send_rows(round, h, round->sorted[h].experts,
              last ? round->choices : round->sorted[h + 1].experts);
    for (int i = 0; i < round->payload_count; i++)
        send_rows(
            round, h,
            h ? round->arrivals[i]
              : tensor_rows(round->payloads[i].home, round->tokens.first, round->tokens.count),
            last ? round->payloads[i].there : round->arrivals[i]);
    exchange_start(&round->exchange);
}

static void load(Round *round, const Payload *payloads) {
    const Dispatcher *d = round->dispatcher;
    round->mark = scratch_mark(d->device);
    for (round->payload_count = 0; tensor_present(payloads->home); payloads++) {
        REQUIRE(round->payload_count < MAX_PAYLOADS);
        if (d->hop_count > 1)
            round->arrivals[round->payload_count] =
                buffer(d, "tokens in transit", d->hops[0].capacity, round->sorted[1].experts.rows,
                       payloads->there);
        round->payloads[round->payload_count++] = *payloads;
    }
}

void dispatch_start(Round *round, const Payload *payloads) {
    load(round, payloads);
    round->packed = scratch_mark(round->dispatcher->device);
    start_hop(round, 0);
}

void dispatch_finish(Round *round) {
    Device *device = round->dispatcher->device;
    await(device, &round->exchange);
    if (round->dispatcher->hop_count > 1) {
        device_release(device, round->packed);
        start_hop(round, 1);
        await(device, &round->exchange);
    }
    device_release(device, round->mark);
}

void dispatch_combine(Round *round, const Payload *payloads, Tensor addend) {
    const Dispatcher *d = round->dispatcher;
    const Range tokens = round->tokens;
    load(round, payloads);
    for (int h = d->hop_count - 1; h >= 0; h--) {
        const Hop *hop = &d->hops[h];
        const ArenaMark mark = scratch_mark(d->device);
        Tensor returned[MAX_PAYLOADS];
        round->exchange = exchange_open(d->comm, CHANNEL_MODEL, hop->group);
        for (int i = 0; i < round->payload_count; i++) {
            const Tensor far = h + 1 == d->hop_count ? payloads[i].there : round->arrivals[i];
            returned[i] =
                buffer(d, "returned tokens", hop->capacity, round->sorted[h].slot_rows.rows, far);
            trade_rows(round, hop, returned[i], far, false);
        }
        exchange_now(d->device, &round->exchange);
        for (int i = 0; i < round->payload_count; i++)
            op_combine(
                d->device,
                &(CombineArgs){.out = h ? round->arrivals[i]
                                        : tensor_rows(payloads[i].home, tokens.first, tokens.count),
                               .rows = returned[i],
                               .slots = round->sorted[h].slots,
                               .addend = h || i ? (Tensor){0}
                                                : tensor_rows(addend, tokens.first, tokens.count)});
        device_release(d->device, mark);
    }
    device_release(d->device, round->mark);
}
