#include "tools/plan/step_costs.h"

#include <stdlib.h>

// A transport that moves nothing, and a meter of ops. Tickets are channels.
typedef struct {
    Transport transport;
    Ledger *ledger;
    int stages;
    Stretch domain; // this rank's
    Work *work;     // that is being added to
    double times;   // that the action under way stands for
    double pool_share[CHANNEL_COUNT];
} Clerk;

static void count_op(void *context, Op op, const OpCost *cost) {
    const Clerk *clerk = context;
    OpCost own = *cost;
    own.bytes -= cost->gating;
    terms_add(clerk->work->ops.of[op], &own, clerk->times);
    if (cost->gating > 0) // prices are fitted with SwiGLU as an op of its own
        terms_add(clerk->work->ops.of[OP_swiglu], &(OpCost){.bytes = cost->gating}, clerk->times);
}

static int open_exchange(Transport *transport, Channel channel, Group group) {
    Clerk *clerk = (Clerk *)transport;
    const int64_t near = min_i64(group.size, clerk->domain.count / abs(group.stride));
    clerk->pool_share[channel] = 1 / (double)max_i64(near, 1);
    return (int)channel;
}

static void count_message(Transport *transport, int ticket, Message message) {
    const Clerk *clerk = (Clerk *)transport;
    Traffic *traffic = &clerk->work->traffic[ticket];
    const double bytes = clerk->times * (double)message.bytes;
    if (!message.sends && ticket == CHANNEL_HOST)
        memset(message.data, 0, (size_t)message.bytes);
    if (message.sends && stretch_has(clerk->domain, message.rank)) {
        traffic->bytes[LINK_SCALE_UP] += bytes;
    } else if (message.sends) {
        traffic->bytes[LINK_SCALE_OUT] += bytes;
        traffic->pooled_bytes += bytes * clerk->pool_share[ticket];
    }
}

static void count_exchange(Transport *transport, int ticket) {
    const Clerk *clerk = (Clerk *)transport;
    clerk->work->traffic[ticket].exchanges += clerk->times;
}

static void wait_for_nothing(Transport *transport, int ticket) {
}

static bool admit_first(void *context, const Timetable *table, const Action *action) {
    return action && action->micro == 0;
}

static bool admit_samples(void *context, const Timetable *table, const Action *action) {
    Clerk *clerk = context;
    Ledger *ledger = clerk->ledger;
    const int64_t last = table->micro_batches - 1;
    clerk->times = action && action->micro == 1 && last > 1 ? (double)(last - 1) : 1;
    if (!action) {
        clerk->work = &ledger->update;
        return false;
    }
    const bool backward = action->serves == ACTION_BACKWARD;
    clerk->work = &ledger->passes[action->chunk / clerk->stages][backward];
    if (action->kind != ACTION_RECEIVE)
        ledger->turns[ledger->turn_count++] =
            (Turn){(int32_t)action->micro, (int16_t)action->chunk, backward};
    return action->micro <= 1 || action->micro == last;
}

void rehearse_briefly(Engine *engine) {
    engine->pipeline.usher = (Usher){admit_first};
    engine->comm.uncounted = true;
    engine_rehearse(engine);
    engine->comm.uncounted = false;
    engine->pipeline.usher = (Usher){0};
}

Ledger ledger_record(Engine *engine, Stage stage, int domain) {
    const int stages = engine->layout.pipeline.size, rank = engine->comm.rank;
    Ledger ledger = {engine->pipeline.tables[true].micro_batches,
                     engine->layout.chunks.count / stages};
    ledger.passes = allocate((size_t)ledger.chunks, sizeof *ledger.passes);
    ledger.turns = allocate((size_t)(2 * ledger.micro_batches * ledger.chunks), sizeof(Turn));
    Clerk clerk = {
        {rank, engine->comm.size, open_exchange, count_message, count_exchange, wait_for_nothing},
        &ledger,
        stages,
        .domain = {rank - rank % domain, domain},
        .work = &ledger.update,
        .times = 1};
    engine->pipeline.usher = (Usher){admit_samples, &clerk};
    engine->device.meter = (Meter){count_op, &clerk};
    engine->comm.transport = &clerk.transport;
    engine_dry_step(engine, stage);
    engine->comm.transport = NULL;
    engine->device.meter = (Meter){0};
    engine->pipeline.usher = (Usher){0};
    return ledger;
}

void ledger_free(Ledger *ledger) {
    free(ledger->passes);
    free(ledger->turns);
    *ledger = (Ledger){0};
}

const char *payload_name(Payload payload) {
    static const char *const NAMES[PAYLOAD_COUNT] = {"tokens", "pipeline", "weights", "gradients",
                                                     "control"};
    return NAMES[payload];
}

static void add_payload(Traffic *sum, const Work *work, Payload payload) {
    static const Payload CARRIED[CHANNEL_COUNT] = {
        [CHANNEL_HOST] = PAYLOAD_CONTROL,     [CHANNEL_MODEL] = PAYLOAD_TOKENS,
        [CHANNEL_WEIGHTS] = PAYLOAD_WEIGHTS,  [CHANNEL_GRADIENTS] = PAYLOAD_GRADIENTS,
        [CHANNEL_FORWARD] = PAYLOAD_PIPELINE, [CHANNEL_BACKWARD] = PAYLOAD_PIPELINE};
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (CARRIED[channel] == payload)
            traffic_add(sum, &work->traffic[channel]);
    }
}

Traffic ledger_traffic(const Ledger *ledger, Payload payload) {
    Traffic sum = {0};
    add_payload(&sum, &ledger->update, payload);
    for (int chunk = 0; chunk < ledger->chunks; chunk++) {
        add_payload(&sum, &ledger->passes[chunk][0], payload);
        add_payload(&sum, &ledger->passes[chunk][1], payload);
    }
    return sum;
}
