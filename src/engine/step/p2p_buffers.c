#include "engine/step/p2p_buffers.h"

#include "engine/parallel/process_groups.h"

// Of what crosses the start of a chunk.
static Flow shapes_at(const Parcels *p, int chunk, bool forward) {
    return forward ? flow_before(p->model, p->errand, p->model->layout->chunks.starts[chunk])
                   : (Flow){{flow_gradient_shape(p->model, p->errand)}};
}

// Lays the parts out in `memory`, if that is present. Returns their bytes.
static int64_t lay_out(Flow *flow, Tensor memory) {
    int64_t bytes = 0;
    for (Tensor *part = flow->parts; part < flow->parts + FLOW_PARTS; part++) {
        if (part->rows && tensor_present(memory))
            *part = tensor_carve(memory, bytes, *part);
        bytes += tensor_room(*part);
    }
    return bytes;
}

Parcels parcels_take(const Model *model, const Errand *errand, Exchange *posts, int count) {
    Parcels p = {model, errand, .posts = posts};
    int64_t bytes = 0;
    for (int chunk = 1; chunk < model->layout->chunks.count; chunk++) {
        Flow forward = shapes_at(&p, chunk, true), back = shapes_at(&p, chunk, false);
        bytes = max_i64(bytes, max_i64(lay_out(&forward, p.memory), lay_out(&back, p.memory)));
    }
    if (count)
        p.memory = saved_tensor(model->device, "parcels between stages", DTYPE_U8, count, bytes);
    return p;
}

static Tensor parcel(const Parcels *p, int number) {
    return tensor_rows(p->memory, number, 1);
}

static void post(const Parcels *p, int number, bool forward, bool sends, int64_t bytes) {
    const Group link = pipeline_link(p->model->layout, forward, sends);
    Exchange *exchange = &p->posts[number];
    *exchange = exchange_open(p->model->comm, forward ? CHANNEL_FORWARD : CHANNEL_BACKWARD, link);
    (sends ? send_tensor : receive_tensor)(exchange, sends,
                                           tensor_cols(parcel(p, number), 0, bytes));
    exchange_start(exchange);
}

static Flow input_shapes(const Parcels *p, const Action *action) {
    return shapes_at(p, action->chunk, action->serves == ACTION_FORWARD);
}

static void reclaim(const Parcels *p, int number) {
    await(p->model->device, &p->posts[number]);
    device_renew(p->model->device, parcel(p, number));
}

void parcels_expect(const Parcels *p, const Action *action) {
    Flow shapes = input_shapes(p, action);
    reclaim(p, action->in);
    post(p, action->in, action->serves == ACTION_FORWARD, false, lay_out(&shapes, (Tensor){0}));
}

Flow parcels_open(const Parcels *p, const Action *action) {
    Flow flow = input_shapes(p, action);
    await(p->model->device, &p->posts[action->in]);
    lay_out(&flow, parcel(p, action->in));
    return flow;
}

void parcels_send(const Parcels *p, const Action *action, const Flow *flow) {
    const bool forward = action->kind == ACTION_FORWARD;
    Flow packed = shapes_at(p, action->chunk + forward, forward);
    reclaim(p, action->out);
    const int64_t bytes = lay_out(&packed, parcel(p, action->out));
    for (FlowPart part = 0; part < FLOW_PARTS; part++) {
        if (tensor_present(packed.parts[part]))
            device_copy(p->model->device, packed.parts[part], flow->parts[part]);
    }
    post(p, action->out, forward, true, bytes);
}

void parcels_finish(const Parcels *p) {
    for (int number = 0; number < p->memory.rows; number++)
        await(p->model->device, &p->posts[number]);
}
