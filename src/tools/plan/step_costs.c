#include "tools/plan/step_costs.h"

#include <stdlib.h>

// A transport that moves nothing, and a meter of ops. Tickets are channels.
typedef struct {
    Transport transport;
    StepCosts *step_costs;
    int stages;
    Range domain; // this rank's
    Work *work;   // that is being added to
    double times; // that the action under way stands for
    double pool_share[CHANNEL_COUNT];
} CountingTransport;

static void count_op(void *context, Op op, const OpCost *cost) {
    const CountingTransport *counting = context;
    OpCost own = *cost;
    own.bytes -= cost->gating;
    terms_add(counting->work->ops.of[op], &own, counting->times);
    if (cost->gating > 0) // prices are fitted with SwiGLU as an op of its own
        terms_add(counting->work->ops.of[OP_swiglu], &(OpCost){.bytes = cost->gating},
                  counting->times);
}

static int open_exchange(Transport *transport, Channel channel, Group group) {
    CountingTransport *counting = (CountingTransport *)transport;
    const int64_t near = min_i64(group.size, counting->domain.count / abs(group.stride));
    counting->pool_share[channel] = 1 / (double)max_i64(near, 1);
    return (int)channel;
}

static void count_message(Transport *transport, int ticket, Message message) {
    const CountingTransport *counting = (CountingTransport *)transport;
    Traffic *traffic = &counting->work->traffic[ticket];
    const double bytes = counting->times * (double)message.bytes;
    if (!message.sends && ticket == CHANNEL_HOST)
        memset(message.data, 0, (size_t)message.bytes);
    if (message.sends && range_has(counting->domain, message.rank)) {
        traffic->bytes[LINK_SCALE_UP] += bytes;
    } else if (message.sends) {
        traffic->bytes[LINK_SCALE_OUT] += bytes;
        traffic->pooled_bytes += bytes * counting->pool_share[ticket];
    }
}

static void count_exchange(Transport *transport, int ticket) {
    const CountingTransport *counting = (CountingTransport *)transport;
    counting->work->traffic[ticket].exchanges += counting->times;
}

static void wait_for_nothing(Transport *transport, int ticket) {
}

static bool admit_first(void *context, const PipelineSchedule *table, const Action *action) {
    return action && action->micro == 0;
}

static bool admit_samples(void *context, const PipelineSchedule *table, const Action *action) {
    CountingTransport *counting = context;
    StepCosts *step_costs = counting->step_costs;
    const int64_t last = table->micro_batches - 1;
    counting->times = action && action->micro == 1 && last > 1 ? (double)(last - 1) : 1;
    if (!action) {
        counting->work = &step_costs->update;
        return false;
    }
    const bool backward = action->serves == ACTION_BACKWARD;
    counting->work = &step_costs->passes[action->chunk / counting->stages][backward];
    if (action->kind != ACTION_RECEIVE)
        step_costs->turns[step_costs->turn_count++] =
            (Turn){(int32_t)action->micro, (int16_t)action->chunk, backward};
    return action->micro <= 1 || action->micro == last;
}

void rehearse_briefly(Engine *engine) {
    engine->pipeline.filter = (ActionFilter){admit_first};
    engine->comm.uncounted = true;
    engine_rehearse(engine);
    engine->comm.uncounted = false;
    engine->pipeline.filter = (ActionFilter){0};
}

StepCosts step_costs_record(Engine *engine, DsaPhase stage, int domain) {
    const int stages = engine->layout.pipeline.size, rank = engine->comm.rank;
    StepCosts step_costs = {engine->pipeline.tables[true].micro_batches,
                            engine->layout.chunks.count / stages};
    step_costs.passes = allocate((size_t)step_costs.chunks, sizeof *step_costs.passes);
    step_costs.turns =
        allocate((size_t)(2 * step_costs.micro_batches * step_costs.chunks), sizeof(Turn));
    CountingTransport counting = {
        {rank, engine->comm.size, open_exchange, count_message, count_exchange, wait_for_nothing},
        &step_costs,
        stages,
        .domain = {rank - rank % domain, domain},
        .work = &step_costs.update,
        .times = 1};
    engine->pipeline.filter = (ActionFilter){admit_samples, &counting};
    engine->device.meter = (Meter){count_op, &counting};
    engine->comm.transport = &counting.transport;
    engine_dry_step(engine, stage);
    engine->comm.transport = NULL;
    engine->device.meter = (Meter){0};
    engine->pipeline.filter = (ActionFilter){0};
    return step_costs;
}

void step_costs_free(StepCosts *step_costs) {
    free(step_costs->passes);
    free(step_costs->turns);
    *step_costs = (StepCosts){0};
}

const char *payload_name(MessageKind payload) {
    static const char *const NAMES[PAYLOAD_COUNT] = {"tokens", "pipeline", "weights", "gradients",
                                                     "control"};
    return NAMES[payload];
}

static void add_payload(Traffic *sum, const Work *work, MessageKind payload) {
    static const MessageKind CARRIED[CHANNEL_COUNT] = {
        [CHANNEL_HOST] = PAYLOAD_CONTROL,     [CHANNEL_MODEL] = PAYLOAD_TOKENS,
        [CHANNEL_WEIGHTS] = PAYLOAD_WEIGHTS,  [CHANNEL_GRADIENTS] = PAYLOAD_GRADIENTS,
        [CHANNEL_FORWARD] = PAYLOAD_PIPELINE, [CHANNEL_BACKWARD] = PAYLOAD_PIPELINE};
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (CARRIED[channel] == payload)
            traffic_add(sum, &work->traffic[channel]);
    }
}

Traffic step_costs_traffic(const StepCosts *step_costs, MessageKind payload) {
    Traffic sum = {0};
    add_payload(&sum, &step_costs->update, payload);
    for (int chunk = 0; chunk < step_costs->chunks; chunk++) {
        add_payload(&sum, &step_costs->passes[chunk][0], payload);
        add_payload(&sum, &step_costs->passes[chunk][1], payload);
    }
    return sum;
}
