#include "engine/step/p2p_buffers.h"

#include "engine/parallel/process_groups.h"

// Of what crosses the start of a chunk.
static StageTensors shapes_at(const P2pBuffers *p, int chunk, bool forward) {
    return forward ? stage_tensors_before(p->model, p->step_context,
                                          p->model->layout->chunks.starts[chunk])
                   : (StageTensors){{stage_gradient_shape(p->model, p->step_context)}};
}

// Lays the parts out in `memory`, if that is present. Returns their bytes.
static int64_t lay_out(StageTensors *flow, Tensor memory) {
    int64_t bytes = 0;
    for (Tensor *part = flow->parts; part < flow->parts + STAGE_TENSOR_COUNT; part++) {
        if (part->rows && tensor_present(memory))
            *part = tensor_carve(memory, bytes, *part);
        bytes += tensor_room(*part);
    }
    return bytes;
}

P2pBuffers p2p_buffers_take(const Model *model, const StepContext *step_context, Exchange *posts,
                            int count) {
    P2pBuffers p = {model, step_context, .posts = posts};
    int64_t bytes = 0;
    for (int chunk = 1; chunk < model->layout->chunks.count; chunk++) {
        StageTensors forward = shapes_at(&p, chunk, true), back = shapes_at(&p, chunk, false);
        bytes = max_i64(bytes, max_i64(lay_out(&forward, p.memory), lay_out(&back, p.memory)));
    }
    if (count)
        p.memory = saved_tensor(model->device, "parcels between stages", DTYPE_U8, count, bytes);
    return p;
}

static Tensor p2p_buffer(const P2pBuffers *p, int number) {
    return tensor_rows(p->memory, number, 1);
}

static void post(const P2pBuffers *p, int number, bool forward, bool sends, int64_t bytes) {
    const Group link = pipeline_link(p->model->layout, forward, sends);
    Exchange *exchange = &p->posts[number];
    *exchange = exchange_open(p->model->comm, forward ? CHANNEL_FORWARD : CHANNEL_BACKWARD, link);
    (sends ? send_tensor : receive_tensor)(exchange, sends,
                                           tensor_cols(p2p_buffer(p, number), 0, bytes));
    exchange_start(exchange);
}

static StageTensors input_shapes(const P2pBuffers *p, const Action *action) {
    return shapes_at(p, action->chunk, action->serves == ACTION_FORWARD);
}

static void reclaim(const P2pBuffers *p, int number) {
    await(p->model->device, &p->posts[number]);
    device_renew(p->model->device, p2p_buffer(p, number));
}

void p2p_buffers_receive(const P2pBuffers *p, const Action *action) {
    StageTensors shapes = input_shapes(p, action);
    reclaim(p, action->in);
    post(p, action->in, action->serves == ACTION_FORWARD, false, lay_out(&shapes, (Tensor){0}));
}

StageTensors p2p_buffers_open(const P2pBuffers *p, const Action *action) {
    StageTensors flow = input_shapes(p, action);
    await(p->model->device, &p->posts[action->in]);
    lay_out(&flow, p2p_buffer(p, action->in));
    return flow;
}

void p2p_buffers_send(const P2pBuffers *p, const Action *action, const StageTensors *flow) {
    const bool forward = action->kind == ACTION_FORWARD;
    StageTensors packed = shapes_at(p, action->chunk + forward, forward);
    reclaim(p, action->out);
    const int64_t bytes = lay_out(&packed, p2p_buffer(p, action->out));
    for (StageTensor part = 0; part < STAGE_TENSOR_COUNT; part++) {
        if (tensor_present(packed.parts[part]))
            device_copy(p->model->device, packed.parts[part], flow->parts[part]);
    }
    post(p, action->out, forward, true, bytes);
}

void p2p_buffers_finish(const P2pBuffers *p) {
    for (int number = 0; number < p->memory.rows; number++)
        await(p->model->device, &p->posts[number]);
}
